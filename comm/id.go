package comm

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"log/slog"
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

const (
	idPrefix = "goccl1-"
	maxIDLen = 1024
)

// MarshalText returns the ID as one word of ASCII.
func (id ID) MarshalText() ([]byte, error) {
	if id == (ID{}) {
		return nil, refuse("the ID is zero; make one with NewID")
	}
	raw := append(binary.LittleEndian.AppendUint64(id.secret[:], id.host), id.address...)
	raw = binary.LittleEndian.AppendUint32(raw, crc32.ChecksumIEEE(raw))
	return base64.RawURLEncoding.AppendEncode([]byte(idPrefix), raw), nil
}

// UnmarshalText reads what MarshalText wrote. Space round it is ignored.
func (id *ID) UnmarshalText(text []byte) error {
	const fixed = len(id.secret) + 8
	if id == nil {
		return refuse("the ID to read into is nil")
	}
	encoded, ok := bytes.CutPrefix(bytes.TrimSpace(text), []byte(idPrefix))
	if !ok || len(encoded) > maxIDLen {
		return refuse(fmt.Sprintf("the text is not an ID, which starts with %q and has at most %d characters", idPrefix, maxIDLen))
	}
	raw, err := base64.RawURLEncoding.AppendDecode(nil, encoded)
	end := len(raw) - crc32.Size
	if err != nil || end < fixed || binary.LittleEndian.Uint32(raw[end:]) != crc32.ChecksumIEEE(raw[:end]) {
		return refuse("the ID is cut short or damaged")
	}
	*id = ID{secret: [32]byte(raw), host: binary.LittleEndian.Uint64(raw[len(id.secret):]), address: string(raw[fixed:end])}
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
