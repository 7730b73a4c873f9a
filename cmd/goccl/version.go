package main

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

func newVersionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version and how this binary was built",
		Args:  cobra.NoArgs,
		Run: func(cmd *cobra.Command, _ []string) {
			fmt.Fprintln(cmd.OutOrStdout(), "goccl", version())
		},
	}
}

func version() string {
	var module string
	cgo := "without cgo: no CUDA, NVML or verbs"
	if info, ok := debug.ReadBuildInfo(); ok {
		module = info.Main.Version
		for _, s := range info.Settings {
			if s.Key == "CGO_ENABLED" && s.Value == "1" {
				cgo = "with cgo"
			}
		}
	}
	return fmt.Sprintf("%s %s %s/%s, %s", cmp.Or(module, "(devel)"), runtime.Version(), runtime.GOOS, runtime.GOARCH, cgo)
}
