package comm

import (
	"crypto/rand"
	"fmt"
	"log/slog"

	"github.com/goccl/goccl/internal/jobid"
)

// ID names a job for [InitRank]. It holds the job's secret, so hand it only to
// the job's ranks. Printing an ID does not show the secret; MarshalText does.
type ID struct {
	secret [32]byte
	// Where rank 0 listens, or "" for a job that stays on host.
	address string
	host    uint64
}

// NewID makes an ID, in any process. The job stays on this host and listens on
// no outside address, unless [WithAddress] or NCCL_COMM_ID says where rank 0 is.
func NewID(opts ...Option) (ID, error) {
	o, err := resolve(opts)
	if err != nil {
		return ID{}, err
	}
	return newID(o.config.CommID), nil
}

func newID(address string) ID {
	id := ID{address: address, host: localHost()}
	rand.Read(id.secret[:])
	return id
}

// MarshalText returns the ID as one word of ASCII.
func (id ID) MarshalText() ([]byte, error) {
	if id == (ID{}) {
		return nil, refuse("the ID is zero; make one with NewID")
	}
	return jobid.Parts{Secret: id.secret, Address: id.address, Host: id.host}.Text(), nil
}

// UnmarshalText reads what MarshalText wrote. Space round it is ignored.
func (id *ID) UnmarshalText(text []byte) error {
	if id == nil {
		return refuse("the ID to read into is nil")
	}
	parts, err := jobid.Parse(text)
	if err != nil {
		return refuse(err.Error())
	}
	*id = ID{secret: parts.Secret, address: parts.Address, host: parts.Host}
	return nil
}

// String describes the ID without its secret.
func (id ID) String() string {
	if id.address == "" {
		return "goccl job on one host"
	}
	return fmt.Sprintf("goccl job at %q", id.address)
}

// Format prints the same for every verb: %d and %#v would show the secret.
func (id ID) Format(f fmt.State, _ rune) { fmt.Fprint(f, id.String()) }

// LogValue keeps the secret out of logs, which would otherwise use MarshalText.
func (id ID) LogValue() slog.Value { return slog.StringValue(id.String()) }
