// Command peers runs goccl and other libraries in interleaved rounds, by one
// method, and prints the median times and their ratios. See docs/benchmarks.md.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/pflag"
)

// driverCommand, as the first argument, makes this program goccl's driver.
const driverCommand = "driver"

func main() { os.Exit(run(os.Args[1:], os.Stdout, os.Stderr)) }

func run(args []string, stdout, stderr io.Writer) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the program at once

	var err error
	if len(args) > 0 && args[0] == driverCommand {
		err = drive(ctx, args[1:], stdout)
	} else {
		o, parseErr := parse(args, stdout)
		if errors.Is(parseErr, pflag.ErrHelp) {
			return 0
		}
		if parseErr != nil {
			fmt.Fprintf(stderr, "peers: %v\nRun with -h for the flags.\n", parseErr)
			return 2
		}
		err = o.execute(ctx, stdout, stderr)
	}
	if err != nil {
		fmt.Fprintf(stderr, "peers: %v\n", err)
		return 1
	}
	return 0
}

func (o *options) execute(ctx context.Context, stdout, stderr io.Writer) error {
	if o.list {
		return o.listSweep(stdout)
	}
	if o.growth {
		return o.checkGrowth(ctx, stdout, stderr)
	}
	if o.install != "" {
		if err := o.installPeers(ctx, stderr); err != nil {
			return err
		}
	}
	if o.build != "" {
		return o.buildAll(ctx, stdout)
	}
	if o.bin == "" {
		dir, err := os.MkdirTemp("", "goccl-peers-")
		if err != nil {
			return err
		}
		defer os.RemoveAll(dir) //nolint:errcheck // only a temporary directory is left behind
		o.bin, o.compile = dir, true
	}
	peers, err := o.findPeers(ctx, stderr)
	if err != nil {
		return err
	}
	if o.sweep {
		return o.runSweep(ctx, peers, stdout, stderr)
	}
	return o.compare(ctx, peers, stdout, stderr)
}
