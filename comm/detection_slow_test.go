//go:build slow

package comm_test

import (
	"strings"
	"testing"
	"time"
)

// promised holds jobs with the default settings to the very times of docs/failures.md.
var promised = pace{silence: 10 * time.Second}

func TestPromisedDetectionTimes(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		for _, d := range promised.detections(device) {
			promised.check(t, d)
		}
	})
}

func TestPromisedCloseTime(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		for seed := range uint64(3) {
			promised.checkClose(t, device, "p2p,shm", seed)
			promised.checkClose(t, device, "tcp", seed)
		}
	})
}

func TestPromisedPatience(t *testing.T) {
	t.Run("late", func(t *testing.T) {
		t.Parallel()
		promised.checkLateRanks(t)
	})
	t.Run("busy", func(t *testing.T) {
		t.Parallel()
		asProcesses(t, 3, nil, job{Scenario: busyRanks, Ranks: 3, Env: promised.settings(nil)})
	})
}

func TestPromisedTimeForACutOffRendezvousHost(t *testing.T) {
	l := newLab(t, 4)
	ranks := l.startRanks("for ever", 1, rendezvous)
	awaitRunning(ranks...)
	l.on("ip link set port0 nomaster; sleep 3; ip link set port0 master switch; sleep 10", l.Switch)
	if said := ranks[1].String(); strings.Contains(said, "blames") {
		t.Fatalf("an outage of 3 s has ended the job: %s", said)
	}
	l.on("ip link set port0 nomaster", l.Switch)
	start := time.Now()
	for _, p := range ranks[1:] {
		if p.ends(false, "blames rank 0", "silent for 10s"); p.String() != ranks[1].String() {
			t.Errorf("the ranks disagree:\n%s\n%s", ranks[1], p)
		}
	}
	ranks[0].ends(false, "silent for 10s")
	if t.Logf("all had exited after %v", time.Since(start)); time.Since(start) > 15*time.Second {
		t.Error("that is over 15 s")
	}
}
