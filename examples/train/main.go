// Command train fits a multi-layer perceptron on several ranks, with package ddp.
//
//	go run ./examples/train                                     # its own ranks, generated data
//	go run ./examples/train /usr/share/datasets/fashion-mnist   # a folder of IDX files
//
// The same binary runs under goccl run, srun, mpirun and torchrun.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"math"
	"os"
	"os/signal"
	"runtime"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/examples/internal/images"
)

type settings struct {
	folder                                     string
	ranks, epochs, steps, batch, passes, every int
	hidden                                     []int
	rate                                       float64
	seed                                       uint64
	bfloat16, overlap                          bool
}

func main() {
	log.SetFlags(0)
	log.SetPrefix("train: ")
	s, err := parse(os.Args[1:])
	if err != nil {
		log.Print(err, " (see -help)")
		os.Exit(2)
	}
	if err := run(s); err != nil {
		log.Fatal(err)
	}
}

func parse(args []string) (s settings, err error) {
	flags := flag.NewFlagSet("train", flag.ExitOnError)
	flags.Usage = func() {
		fmt.Fprintln(flags.Output(), "usage: train [flags] [FOLDER]\n\nFOLDER holds the four IDX files of MNIST or Fashion-MNIST. Without it, the data is generated.")
		flags.PrintDefaults()
	}
	flags.IntVar(&s.ranks, "ranks", 0, "ranks in this process (default 1 under a launcher, and otherwise 2 to 4)")
	flags.IntVar(&s.epochs, "epochs", 4, "passes over the data")
	flags.IntVar(&s.steps, "steps", 0, "train for so many steps, in place of -epochs")
	flags.IntVar(&s.batch, "batch", 256, "examples in a step, over all ranks")
	flags.IntVar(&s.passes, "accumulate", 1, "backward passes among which a rank divides its examples")
	flags.IntVar(&s.every, "every", 40, "steps between lines of progress")
	hidden := flags.String("hidden", "256,128", "widths of the hidden layers")
	flags.Float64Var(&s.rate, "rate", 0.05, "the highest learning rate")
	flags.Uint64Var(&s.seed, "seed", 1, "for the initial parameters and the order of the data")
	flags.BoolVar(&s.bfloat16, "bf16", false, "send gradients as bfloat16")
	flags.BoolVar(&s.overlap, "overlap", true, "average gradients during the backward pass")
	if _ = flags.Parse(args); flags.NArg() > 0 { // it exits on an error
		s.folder = flags.Arg(0)
		if _ = flags.Parse(flags.Args()[1:]); flags.NArg() > 0 || s.folder == "" {
			return s, errors.New("name one folder, or none")
		}
	}
	for _, text := range strings.FieldsFunc(*hidden, func(r rune) bool { return r == ',' }) {
		width, err := strconv.Atoi(text)
		if err != nil || width < 1 || width > 1<<15 {
			return s, fmt.Errorf("-hidden: %q is not a width from 1 to %d", text, 1<<15)
		}
		s.hidden = append(s.hidden, width)
	}
	flags.Visit(func(f *flag.Flag) {
		if n, counts := f.Value.(flag.Getter).Get().(int); counts && (n < 1 || n > math.MaxInt32) {
			err = fmt.Errorf("-%s must be from 1 to %d", f.Name, math.MaxInt32)
		}
	})
	if !(s.rate > 0) {
		err = errors.New("-rate must be positive")
	}
	return s, err
}

func run(s settings) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if !comm.Launched() {
		s.ranks = cmp.Or(s.ranks, min(4, max(2, runtime.GOMAXPROCS(0))))
	}
	comms, err := comm.InitLocal(ctx, max(1, s.ranks))
	if err != nil {
		return err
	}
	// After joining, so that other ranks learn of it if this one cannot read the data.
	data, loadErr := images.Load(s.folder)
	var ranks errgroup.Group
	for _, c := range comms {
		ranks.Go(func() error {
			defer c.Close()
			if loadErr != nil {
				return loadErr
			}
			return train(ctx, c, s, data)
		})
	}
	return ranks.Wait()
}
