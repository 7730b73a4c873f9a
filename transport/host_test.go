package transport_test

import (
	"bytes"
	"errors"
	"testing"
	"time"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/tcp"
)

const slotBytes = 64 << 10

// put sends a message if there is room.
func put(t *testing.T, q transport.Queue, tag uint64, msg []byte) bool {
	t.Helper()
	room, err := q.Reserve(len(msg))
	if must(t, err); room == nil {
		return false
	}
	if len(room) != len(msg) {
		t.Fatalf("reserved %d bytes, got %d", len(msg), len(room))
	}
	copy(room, msg)
	must(t, q.Commit(tag))
	return true
}

// putSoon waits for credit that is on its way. The receiver keeps looking.
func putSoon(t *testing.T, q, receiver transport.Queue, tag uint64, msg []byte) {
	t.Helper()
	eventually(t, "there is room", func() bool {
		flush(t, receiver)
		return put(t, q, tag, msg)
	})
}

func flush(t *testing.T, q transport.Queue) bool {
	t.Helper()
	stream, ok := q.(transport.Stream)
	if !ok {
		return true
	}
	flushed, err := stream.Flush()
	must(t, err)
	return flushed
}

// take checks the next message. The sender, which may be nil, keeps pushing.
func take(t *testing.T, q, sender transport.Queue, tag uint64, want []byte) {
	t.Helper()
	eventually(t, "a message arrives", func() bool {
		flush(t, sender)
		msg, err := q.Peek(tag, len(want))
		must(t, err)
		return msg != nil
	})
	if msg, err := q.Peek(tag, len(want)); err != nil || !bytes.Equal(msg, want) {
		t.Fatalf("message %d of %d bytes is not what was sent: %v", tag, len(want), err)
	}
	q.Release()
}

// fill sends messages tagged from 0 until there is no room, and counts them. There must be
// room for plan.Depth.
func fill(t *testing.T, q, receiver transport.Queue) (sent uint64) {
	t.Helper()
	for ; sent < plan.Depth; sent++ {
		putSoon(t, q, receiver, sent, payload(sent, slotBytes))
	}
	for put(t, q, sent, payload(sent, slotBytes)) {
		if sent++; sent > 4096 {
			t.Fatal("the link takes messages without end")
		}
	}
	return sent
}

func TestMessagesArriveInOrderBothWays(t *testing.T) {
	conform(t, func(t *testing.T, c *couple) {
		a, b := c.hostLinks(t, slotBytes)
		sizes := []int{4095, 4096, 4097, slotBytes - 1, slotBytes}
		for n := 1; n <= 130; n++ {
			sizes = append(sizes, n)
		}
		for i, n := range sizes {
			burst := uint64(1 + i%plan.Depth)
			for tag := range burst {
				putSoon(t, a, b, tag, payload(tag, n))
				putSoon(t, b, a, ^tag, payload(^tag, n))
			}
			for tag := range burst {
				take(t, b, a, tag, payload(tag, n))
				take(t, a, b, ^tag, payload(^tag, n))
			}
		}
		if msg, err := b.Peek(0, 1); msg != nil || err != nil {
			t.Errorf("an empty link gave %v, %v", msg, err)
		}
	})
}

func TestFullLinkPushesBackAndLosesNothing(t *testing.T) {
	conform(t, func(t *testing.T, c *couple) {
		a, b := c.hostLinks(t, slotBytes)
		sent := fill(t, a, b)
		if !put(t, b, 7, []byte{7}) {
			t.Fatal("one full direction blocks the other")
		}
		take(t, a, b, 7, []byte{7})
		for tag := range sent {
			take(t, b, a, tag, payload(tag, slotBytes))
		}
		putSoon(t, a, b, 0, []byte{1})
	})
}

func TestWrongTagIsNeverDelivered(t *testing.T) {
	for name, expected := range map[string]int{"shorter": 1, "equal": 100, "longer": slotBytes} {
		t.Run(name, func(t *testing.T) {
			conform(t, func(t *testing.T, c *couple) {
				a, b := c.hostLinks(t, slotBytes)
				put(t, a, 1<<63|5, payload(0, 100))
				eventually(t, "the tag is refused", func() bool {
					msg, err := b.Peek(5, expected)
					if msg != nil || err != nil && !errors.Is(err, transport.ErrTag) {
						t.Fatalf("got %d bytes and %v", len(msg), err)
					}
					return err != nil
				})
			})
		})
	}
}

// sleeper returns a channel that closes when a very long Sleep has ended.
func sleeper(q transport.Queue, e transport.Event) chan struct{} {
	woken := make(chan struct{})
	go func() {
		defer close(woken)
		q.Sleep(e, time.Hour)
	}()
	time.Sleep(10 * time.Millisecond)
	return woken
}

func isClosed(c chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func TestSleepEnds(t *testing.T) {
	conform(t, func(t *testing.T, c *couple) {
		a, b := c.hostLinks(t, slotBytes)
		b.Sleep(transport.Message, time.Millisecond)

		woken := sleeper(b, transport.Message)
		put(t, a, 1, []byte{1})
		eventually(t, "a message wakes the receiver", func() bool { return isClosed(woken) })
		b.Sleep(transport.Message, time.Hour) // the message is there already
		take(t, b, a, 1, []byte{1})

		fill(t, a, b)
		a.Sleep(transport.Room, time.Millisecond)
		woken = sleeper(a, transport.Room)
		var tag uint64
		eventually(t, "room wakes the sender", func() bool {
			msg, err := b.Peek(tag, slotBytes)
			if must(t, err); msg != nil {
				b.Release()
				tag++
			}
			return isClosed(woken)
		})
	})
}

func TestFlushedMessagesSurviveClose(t *testing.T) {
	conform(t, func(t *testing.T, c *couple) {
		const n = 4 << 10
		o := c.dialHost(t, slotBytes).uses(t, c.best())
		for tag := range uint64(plan.Depth) {
			putSoon(t, o.links[0], o.links[1], tag, payload(tag, n))
		}
		eventually(t, "all is flushed", func() bool { return flush(t, o.links[0]) })
		must(t, o.close[0]())
		for tag := range uint64(plan.Depth) {
			take(t, o.links[1], nil, tag, payload(tag, n))
		}
		if msg, _ := o.links[1].Peek(plan.Depth, n); msg != nil {
			t.Error("a closed link made up a message")
		}
	})
}

// Short and long messages alternate, and the socket fills up among both.
func TestHeldMessagesKeepTheirOrder(t *testing.T) {
	for _, sockets := range []config.Sockets{{}, {Count: 2, Encrypt: true}} {
		c := newCouple(t, tcp.Transport{})
		c.pairs[0].Sockets = sockets
		a, b := c.hostLinks(t, slotBytes)
		message := func(tag uint64) []byte { return payload(tag, []int{1, 9000, 33, 16 << 10, slotBytes}[tag*tag%11%5]) }
		var sent, received uint64
		for range 3 {
			for ok := true; ok; {
				if sent%7 == 0 {
					a.(transport.Holder).Hold()
				}
				if sent%2 == 0 {
					ok = put(t, a, sent, message(sent))
				} else {
					ok, _ = a.(transport.Stream).Send(sent, message(sent)) // take finds any failure
				}
				if sent == 0 {
					b.Sleep(transport.Message, 20*time.Millisecond)
					if msg, err := b.Peek(0, 1); msg != nil || err != nil {
						t.Fatalf("a held message has left: %v, %v", msg, err)
					}
				}
				if ok {
					sent++
				}
			}
			for ; received < sent; received++ {
				take(t, b, a, received, message(received))
			}
		}
	}
}

// The messages exceed any socket buffer, so each moves in pieces.
func TestStreamMakesPartialProgress(t *testing.T) {
	for _, sockets := range []config.Sockets{{}, {Count: 2, Encrypt: true}} {
		c := newCouple(t, tcp.Transport{})
		c.pairs[0].Sockets = sockets
		streamInPieces(t, c)
	}
}

func streamInPieces(t *testing.T, c *couple) {
	const n, messages = 16 << 20, 3
	a, b := c.hostLinks(t, n)
	sender, receiver := a.(transport.Stream), b.(transport.Stream)
	for tag := range uint64(messages) {
		msg := payload(tag, n-int(tag))
		if done, err := sender.Send(tag, msg); !done {
			t.Fatalf("no room for message %d: %v", tag, err)
		}
		clear(msg) // it is the caller's again
	}
	if flush(t, a) {
		t.Fatal("the socket took everything at once")
	}
	for tag := range uint64(messages) {
		got := make([]byte, n-int(tag))
		eventually(t, "the message is whole", func() bool {
			flush(t, a)
			done, err := receiver.Receive(tag, got)
			must(t, err)
			return done
		})
		if !bytes.Equal(got, payload(tag, len(got))) {
			t.Errorf("message %d is not what was sent", tag)
		}
	}
}

func TestStreamReportsAClosedPeer(t *testing.T) {
	c := newCouple(t, tcp.Transport{})
	o := c.dialHost(t, slotBytes).uses(t, c.best())
	must(t, o.close[0]())
	eventually(t, "receiving fails", func() bool {
		_, err := o.links[1].Peek(0, 1)
		return err != nil
	})
	eventually(t, "sending fails", func() bool {
		_, err := o.links[1].(transport.Stream).Send(0, []byte{1})
		return err != nil
	})
}
