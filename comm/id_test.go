package comm

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
)

func TestIDSurvivesTextAndDetectsDamage(t *testing.T) {
	for _, address := range []string{"", "localhost:29500", "[::1]:1"} {
		id, err := NewID(WithAddress(address))
		text, textErr := id.MarshalText()
		var read ID
		if err := errors.Join(err, textErr, read.UnmarshalText(fmt.Appendf(nil, " %s\r\n", text))); err != nil || read != id {
			t.Fatalf("%q: read %v: %v", address, read, err)
		}
		damaged := [][]byte{nil, []byte("hello"), bytes.Repeat(text, 100)}
		for i := range len(text) - 1 { // the last character has bits to spare
			changed := bytes.Clone(text)
			changed[i] ^= 2
			damaged = append(damaged, text[:i], changed)
		}
		for _, text := range damaged {
			if err := read.UnmarshalText(text); !errors.Is(err, ErrArgument) || read != id {
				t.Errorf("%q gave %v", text, err)
			}
		}
		if err := (*ID)(nil).UnmarshalText(text); !errors.Is(err, ErrArgument) {
			t.Errorf("a nil ID gave %v", err)
		}
	}
	if _, err := (ID{}).MarshalText(); !errors.Is(err, ErrArgument) {
		t.Errorf("the zero ID gave %v", err)
	}
}

func TestIDOfAnotherHostIsRefused(t *testing.T) {
	id := newID("")
	id.host++
	if _, err := InitRank(t.Context(), id, 1, 2); !errors.Is(err, ErrArgument) || !strings.Contains(err.Error(), "another host") {
		t.Errorf("got %v", err)
	}
}

func TestSecretIsNeverShown(t *testing.T) {
	var shown bytes.Buffer
	log := slog.New(slog.NewJSONHandler(&shown, &slog.HandlerOptions{Level: slog.LevelDebug}))
	id := newID("")
	c, err := InitRank(t.Context(), id, 0, 1, WithLogger(log))
	if err = errors.Join(err, c.Close()); err != nil {
		t.Fatal(err)
	}
	log.Info("joined", "id", id, "pointer", &id, "comm", c)
	start := id.secret[:9]
	forms := []string{string(start), base64.RawURLEncoding.EncodeToString(start), base64.StdEncoding.EncodeToString(start)}
	for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%q", "%x", "%X", "%d", "%o"} {
		fmt.Fprintf(&shown, strings.Repeat(verb, 4), id, &id, []ID{id}, struct{ Job ID }{id})
		forms = append(forms, strings.Trim(strings.TrimPrefix(fmt.Sprintf(verb, start), "[]byte"), `[]{}"`))
	}
	fmt.Fprintf(&shown, "%+v %s", c, c)
	for _, form := range forms {
		if strings.Contains(shown.String(), form) {
			t.Errorf("the secret shows as %q", form)
		}
	}
}
