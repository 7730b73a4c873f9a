// Package jobid is the text form of a job's ID, which comm writes and goccl status reads too.
package jobid

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
)

const (
	prefix = "goccl1-"
	// MaxLen is the most characters that follow the prefix.
	MaxLen = 1024
)

// Parts are the contents of an ID.
type Parts struct {
	Secret  [32]byte
	Address string
	Host    uint64
}

// Text returns one word of ASCII.
func (p Parts) Text() []byte {
	raw := append(binary.LittleEndian.AppendUint64(p.Secret[:], p.Host), p.Address...)
	raw = binary.LittleEndian.AppendUint32(raw, crc32.ChecksumIEEE(raw))
	return base64.RawURLEncoding.AppendEncode([]byte(prefix), raw)
}

// Parse reads what Text wrote. Space round it is ignored.
func Parse(text []byte) (p Parts, _ error) {
	const fixed = len(p.Secret) + 8
	encoded, ok := bytes.CutPrefix(bytes.TrimSpace(text), []byte(prefix))
	if !ok || len(encoded) > MaxLen {
		return p, fmt.Errorf("the text is not an ID, which starts with %q and has at most %d characters", prefix, MaxLen)
	}
	raw, err := base64.RawURLEncoding.AppendDecode(nil, encoded)
	end := len(raw) - crc32.Size
	if err != nil || end < fixed || binary.LittleEndian.Uint32(raw[end:]) != crc32.ChecksumIEEE(raw[:end]) {
		return p, errors.New("the ID is cut short or damaged")
	}
	return Parts{Secret: [32]byte(raw), Host: binary.LittleEndian.Uint64(raw[len(p.Secret):]), Address: string(raw[fixed:end])}, nil
}
