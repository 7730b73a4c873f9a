package comm

import (
	"fmt"
	"log/slog"
	"net"
	"strconv"

	"github.com/goccl/goccl/internal/config"
)

// Option adjusts how a rank joins. It wins over the environment.
type Option func(*options)

type options struct {
	config       *config.Config
	devices      []int
	log          *slog.Logger
	address      string
	reproducible bool
}

// WithDevice picks the rank's GPU by its CUDA ordinal. Without it, and without
// GOCCL_DEVICE, that is the GPU of the first device buffer in a call. If
// [AllocDevice] comes first, it is the rank's place on its host, modulo the
// number of GPUs. If every rank names its GPU, CUDA starts as they join.
func WithDevice(ordinal int) Option { return WithDevices(ordinal) }

// WithDevices deals GPUs to the ranks of [InitAll] or [InitLocal], in turn.
func WithDevices(ordinals ...int) Option { return func(o *options) { o.devices = ordinals } }

// WithLogger sends warnings and set-up details to log, in place of the logger
// that NCCL_DEBUG describes.
func WithLogger(log *slog.Logger) Option { return func(o *options) { o.log = log } }

// WithAddress gives the host:port at which rank 0 listens for the other ranks,
// as NCCL_COMM_ID does. [NewID] needs one for a job that spans hosts.
func WithAddress(address string) Option { return func(o *options) { o.address = address } }

// WithReproducible makes every reduction that of the ranks' values in rank order,
// from left to right, in the accumulator's type. The bits then depend on nothing
// else: not on the size, the transport, the layout, nor on CPU or GPU. It holds
// for the job if any rank asks, as with GOCCL_REPRODUCIBLE=1.
func WithReproducible() Option { return func(o *options) { o.reproducible = true } }

func resolve(given []Option) (*options, error) {
	o := new(options)
	for _, option := range given {
		if option == nil {
			return nil, refuse("an Option is nil")
		}
		option(o)
	}
	var err error
	if o.config == nil {
		if o.config, err = config.Load(); err != nil {
			return nil, fmt.Errorf("goccl: %w", err)
		}
	}
	if o.log == nil {
		if o.log, err = o.config.Logger(); err != nil {
			return nil, fmt.Errorf("goccl: %w", err)
		}
	}
	o.config.Reproducible = o.config.Reproducible || o.reproducible
	if o.address != "" {
		if err := checkAddress(o.address); err != nil {
			return nil, refuse("WithAddress: " + err.Error())
		}
		o.config.CommID = o.address
	}
	for _, ordinal := range o.devices {
		if ordinal < 0 {
			return nil, refuse(fmt.Sprintf("device %d is negative", ordinal))
		}
	}
	if len(o.devices) == 0 {
		o.devices = []int{o.config.Device}
	}
	return o, nil
}

// maxAddressLen fits the longest host name and a port.
const maxAddressLen = 260

func checkAddress(address string) error {
	if len(address) > maxAddressLen {
		return fmt.Errorf("the address has more than %d characters", maxAddressLen)
	}
	_, port, err := net.SplitHostPort(address)
	if err != nil {
		return err
	}
	if number, err := strconv.ParseUint(port, 10, 16); err != nil || number == 0 {
		return fmt.Errorf("the port %q is not from 1 to 65535", port)
	}
	return nil
}
