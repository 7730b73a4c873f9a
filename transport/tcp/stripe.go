package tcp

import "math"

// stripeBytes is how much of a link's byte stream one socket carries before the next
// takes over. A small message thus still costs one system call, while a large one
// fills the kernel's buffers of all the sockets, which then send side by side.
const stripeBytes = 64 << 10

// A cursor is a position in one direction of the stream.
type cursor struct{ socket, offset int }

// room returns how many bytes the current socket takes next.
func (c *cursor) room(sockets int) int {
	if sockets == 1 {
		return math.MaxInt
	}
	return stripeBytes - c.offset
}

func (c *cursor) advance(n, sockets int) {
	if sockets == 1 {
		return
	}
	if c.offset += n; c.offset == stripeBytes {
		c.socket, c.offset = (c.socket+1)%sockets, 0
	}
}

// skip drops the first n bytes of head and body, and clip all but the first n.
func skip(head, body []byte, n int) (_, _ []byte) {
	return head[min(n, len(head)):], body[max(0, n-len(head)):]
}

func clip(head, body []byte, n int) (_, _ []byte) {
	return head[:min(n, len(head))], body[:min(len(body), max(0, n-len(head)))]
}
