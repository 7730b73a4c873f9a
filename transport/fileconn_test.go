package transport

import (
	"crypto/rand"
	"net"
	"testing"
	"time"
)

func TestHungUpSeesPastUnreadNotes(t *testing.T) {
	at := &net.UnixAddr{Net: "unixpacket", Name: "@goccl-test-" + rand.Text()}
	listener, err := net.ListenUnix(at.Net, at)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	dialled, err := net.DialUnix(at.Net, nil, at)
	if err != nil {
		t.Fatal(err)
	}
	defer dialled.Close()
	accepted, err := listener.AcceptUnix()
	if err != nil {
		t.Fatal(err)
	}
	ours, theirs := &FileConn{dialled}, &FileConn{accepted}
	if err := theirs.Put(Note{1}, nil); err != nil || ours.HungUp() {
		t.Errorf("with the peer there: %v, hung up: %v", err, ours.HungUp())
	}
	theirs.Close()
	// Another test's child may hold the socket between its fork and its exec.
	for start := time.Now(); !ours.HungUp(); time.Sleep(time.Millisecond) {
		if time.Since(start) > 10*time.Second {
			t.Fatal("the peer's close went unnoticed")
		}
	}
}
