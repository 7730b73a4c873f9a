package transport

import (
	"testing"
	"testing/fstest"
)

func TestSocketsFollowTheInterface(t *testing.T) {
	classNet := fstest.MapFS{
		"gigabit/speed": {Data: []byte("1000\n")}, "ten/speed": {Data: []byte("10000\n")},
		"quarter/speed": {Data: []byte("25000\n")}, "fast/speed": {Data: []byte("400000\n")},
		"virtio/speed": {Data: []byte("-1\n")}, "ena/device/vendor": {Data: []byte("0x1d0f\n")},
	}
	for name, want := range map[string]int{"gigabit": 1, "ten": 1, "quarter": 3, "fast": 4, "virtio": 1, "ena": 4, "absent": 1} {
		if got := socketsFor(classNet, name); got != want {
			t.Errorf("%s gets %d sockets, want %d", name, got, want)
		}
	}
}
