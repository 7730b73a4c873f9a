package launch

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
)

func output(ctx context.Context, s Spec) (string, error) {
	var out bytes.Buffer
	s.Stdout, s.Stderr = &out, &out
	err := Run(ctx, s)
	return out.String(), err
}

// numbers returns the words of text that are numbers, and wants n of them.
func numbers(t *testing.T, text string, n int) []int {
	t.Helper()
	var found []int
	for word := range strings.FieldsSeq(text) {
		if number, err := strconv.Atoi(word); err == nil {
			found = append(found, number)
		}
	}
	if len(found) != n {
		t.Fatalf("want %d numbers in %q", n, text)
	}
	return found
}

func TestRunMakesAJobOfItsOwn(t *testing.T) {
	t.Parallel()
	outer := strings.Fields(srunEnv + ompiEnv + hydraEnv + torchEnv + "NCCL_COMM_ID=a:1 GOCCL_TOKEN=outer")
	var secrets []string
	for _, env := range [][]string{nil, outer, outer} {
		out, err := output(t.Context(), Spec{N: 3, Path: os.Args[0], Args: []string{"rank"}, Env: env})
		if err != nil {
			t.Fatal(err, out)
		}
		secret := oneHostSecret(t, out, 3)
		if slices.Contains(secrets, secret) {
			t.Error("two jobs share a secret")
		}
		secrets = append(secrets, secret)
	}
}

func TestRunConnectsTheStreams(t *testing.T) {
	t.Parallel()
	var stdout, stderr bytes.Buffer
	spec := script(3, `echo "$RANK:$(cat):$EXTRA" >&2; head -c 300000 /dev/zero`)
	spec.Env = []string{"EXTRA=x y"}
	spec.Stdin, spec.Stdout, spec.Stderr = strings.NewReader("input"), &stdout, &stderr
	check(t, Run(t.Context(), spec))
	got := slices.Sorted(strings.Lines(stderr.String()))
	if want := []string{"0:input:x y\n", "1::x y\n", "2::x y\n"}; !slices.Equal(got, want) || stdout.Len() != 900000 {
		t.Errorf("stderr %q and %d bytes of stdout", got, stdout.Len())
	}
}

func TestFailureEndsEveryRankAndChild(t *testing.T) {
	t.Parallel()
	// Rank 0 fails once the others are ready. Rank 1 heeds SIGTERM; rank 2 and its child do not.
	spec := script(3, `cd "$DIR"
		case $RANK in
		1) trap 'echo terminated; exit 9' TERM ;;
		2) trap '' TERM ;;
		esac
		sleep 600 & echo $$ $!
		touch $RANK
		[ $RANK = 0 ] || wait
		until [ -e 1 ] && [ -e 2 ]; do sleep 0.01; done
		exit 3`)
	spec.Env = []string{"DIR=" + t.TempDir()}
	out, err := output(t.Context(), spec)
	if exit, ok := errors.AsType[*ExitError](err); !ok || *exit != (ExitError{Rank: 0, Code: 3}) || !strings.Contains(out, "terminated") {
		t.Errorf("%v, with output %q", err, out)
	}
	awaitState(t, "ZX", numbers(t, out, 6)...)
}

func TestSuccessEndsStrayChildren(t *testing.T) {
	t.Parallel()
	out, err := output(t.Context(), script(2, `sleep 600 & echo $!`))
	check(t, err)
	awaitState(t, "ZX", numbers(t, out, 2)...)
}

func TestContextEndsTheJob(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancelCause(t.Context())
	cause := errors.New("enough")
	r, w := io.Pipe()
	spec := script(1, `echo $$; exec sleep 600`)
	spec.Stdout = w
	result := make(chan error)
	go func() { result <- Run(ctx, spec) }()
	var pid int
	_, err := fmt.Fscanln(r, &pid)
	cancel(cause)
	check(t, err)
	if err := <-result; !errors.Is(err, cause) {
		t.Errorf("got %v, want the context's cause", err)
	}
	awaitState(t, "X", pid)
}
