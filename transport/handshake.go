package transport

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"io"
	"net"
	"slices"
)

// A linkKey is random, and reaches the peer over the control plane alone, so to hold
// it proves both job and rank. It never crosses a socket:
//
//	dialler:  ticket, nonce
//	listener: nonce, mac("listener", nonces)
//	dialler:  terms, mac("dialler", nonces, terms)
//
// Whoever answers at a wrong address gets the first line, which cannot be completed.
// The dialler sends the last line only on the sockets that it keeps.
type linkKey []byte

const (
	nonceBytes = 16
	macBytes   = sha256.Size
	termsBytes = 3
)

// A ticket tells a shared listener which link a caller wants.
type ticket [macBytes]byte

// terms place a socket in its link.
type terms struct {
	index, count int
	encrypt      bool
}

var errStranger = errors.New("answered by a stranger")

func random(n int) []byte {
	b := make([]byte, n)
	rand.Read(b)
	return b
}

func (k linkKey) mac(role string, parts ...[]byte) []byte {
	h := hmac.New(sha256.New, k)
	h.Write(append([]byte(role), slices.Concat(parts...)...))
	return h.Sum(nil)
}

func (k linkKey) ticket() ticket { return ticket(k.mac("ticket")) }

func readLine(conn net.Conn, n int) ([]byte, error) {
	line := make([]byte, n)
	_, err := io.ReadFull(conn, line)
	return line, err
}

// call is a socket whose listener has proven itself.
type call struct {
	net.Conn
	key    linkKey
	nonces []byte
}

// greet says the first line and checks the second.
func (k linkKey) greet(conn net.Conn) (*call, error) {
	ours, t := random(nonceBytes), k.ticket()
	if _, err := conn.Write(append(t[:], ours...)); err != nil {
		return nil, err
	}
	line, err := readLine(conn, nonceBytes+macBytes)
	if err != nil {
		return nil, err
	}
	nonces := slices.Concat(ours, line[:nonceBytes])
	if !hmac.Equal(line[nonceBytes:], k.mac("listener", nonces)) {
		return nil, errStranger
	}
	return &call{conn, k, nonces}, nil
}

// keep says the last line.
func (c *call) keep(t terms) error {
	line := []byte{byte(t.index), byte(t.count), 0}
	if t.encrypt {
		line[2] = 1
	}
	_, err := c.Write(append(line, c.key.mac("dialler", c.nonces, line)...))
	return err
}

// challenge says the second line and checks the last.
func (k linkKey) challenge(conn net.Conn, theirs []byte) (terms, error) {
	ours := random(nonceBytes)
	nonces := slices.Concat(theirs, ours)
	if _, err := conn.Write(append(ours, k.mac("listener", nonces)...)); err != nil {
		return terms{}, err
	}
	line, err := readLine(conn, termsBytes+macBytes)
	if err != nil {
		return terms{}, err
	}
	t := terms{int(line[0]), int(line[1]), line[2] != 0}
	if !hmac.Equal(line[termsBytes:], k.mac("dialler", nonces, line[:termsBytes])) || t.index >= t.count {
		return terms{}, errStranger
	}
	return t, nil
}

// interruptibly runs talk, and closes conn if that fails or ctx ends meanwhile.
func interruptibly(ctx context.Context, conn net.Conn, talk func() error) error {
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	err := talk()
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		conn.Close()
	}
	return err
}
