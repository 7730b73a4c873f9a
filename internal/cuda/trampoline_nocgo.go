//go:build !cgo

package cuda

import "fmt"

func link(string) error { return fmt.Errorf("%w: built without cgo", ErrNoDriver) }

func invoke(*symbol, uintptr, []arg) int { return errNoDevice }

func openIPC(uintptr, *Ptr, *IPCHandle) int { return notLinked }

func diverts() bool { return false }
