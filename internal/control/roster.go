package control

import (
	"bytes"
	"compress/flate"
	"crypto/sha256"
	"errors"
	"io"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/goccl/goccl/internal/control/pb"
	"github.com/goccl/goccl/internal/shared"
)

// encodeRoster deflates, because cards are much alike and rank 0 sends every rank a copy.
func encodeRoster(roster *pb.Roster) ([]byte, error) {
	plain, err := proto.Marshal(roster)
	if err != nil {
		return nil, err
	}
	var packed bytes.Buffer
	w, err := flate.NewWriter(&packed, flate.BestSpeed)
	if err != nil {
		return nil, err
	}
	_, err = w.Write(plain)
	err = errors.Join(err, w.Close())
	return packed.Bytes(), err
}

var rosters shared.Table[pb.Roster]

// decodeRoster returns one read-only roster to all of a job's ranks in this process.
func decodeRoster(packed []byte) (*pb.Roster, error) {
	name := sha256.Sum256(packed)
	return rosters.Get(string(name[:]), func() (*pb.Roster, error) {
		plain, err := io.ReadAll(io.LimitReader(flate.NewReader(bytes.NewReader(packed)), maxWire))
		roster := &pb.Roster{}
		if err == nil {
			err = proto.Unmarshal(plain, roster)
		}
		unusable := func(m *pb.Member) bool { return !validMember(m) || !roster.GetOneHost() && len(m.GetAddrs()) == 0 }
		if err == nil && slices.ContainsFunc(roster.GetMembers(), unusable) {
			err = errors.New("a member is unusable")
		}
		return roster, err
	})
}
