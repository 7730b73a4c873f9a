package transport_test

import (
	"strings"
	"testing"

	"github.com/goccl/goccl/transport/tcp"
)

// The test plays rank 0, and says what no rank would. It names no address.
func TestAPeersNumbersAreCheckedAndItsWordsStayText(t *testing.T) {
	for want, messages := range map[string]map[string]string{
		"rank 0 asks for 1000000000 sockets": {"test": `{}`, "test/tcp": `{"Sockets":1000000000}`, "test/tcp/verdict": `""`},
		`a\x1b[2J, level=ERROR`:              {"test": `{}`, "test/tcp/verdict": `"a\u001b[2J\nlevel=ERROR"`},
		`ruled out by a\r\nb`:                {"test": `{"Bans":{"8":"a\r\nb"}}`},
	} {
		c := newCouple(t, tcp.Transport{})
		for topic, msg := range messages {
			must(t, c.Send(c.ctx, 1, topic, []byte(msg)))
		}
		if _, _, err := c.choosers[1].Host(c.ctx, c.pairs[1], slotBytes); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q does not say %q", err, want)
		}
	}
}
