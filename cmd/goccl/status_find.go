package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/goccl/goccl/internal/control"
	"github.com/goccl/goccl/internal/control/pb"
	"github.com/goccl/goccl/internal/launch"
	"github.com/goccl/goccl/internal/status"
)

// A lead is a secret and some ranks that hold it. They may be of several jobs.
type lead struct {
	inspector *control.Inspector
	places    []*pb.Place // the nearest first
	// What tickets have told, by the ranks' names.
	sizes     map[string]int
	processes map[string]status.Process
}

var errNoJob = errors.New("no job of yours is running on this host: run goccl status on one of the job's hosts, as its user")

// leadsOfProcesses reads the tickets of a process and its descendants or, for 0,
// of all that are the user's.
func leadsOfProcesses(root int, patience time.Duration) ([]*lead, error) {
	pids, err := processesUnder(root)
	if err != nil {
		return nil, err
	}
	var leads []*lead
	byJob, further := map[[2]string]*lead{}, map[*lead][]*pb.Place{}
	host, _ := os.Hostname()
	ours, elsewhere := networkOf("self"), 0
	for _, pid := range pids {
		tickets, err := control.Tickets(pid)
		if err != nil && pid == root {
			return nil, fmt.Errorf("cannot look into process %d: run goccl status as its user, or give the job's secret: %w", pid, err)
		}
		if len(tickets) > 0 && networkOf(strconv.Itoa(pid)) != ours {
			elsewhere = pid
			continue
		}
		for _, ticket := range tickets {
			key := [2]string{string(ticket.GetSecret()), ticket.GetRendezvous()}
			l := byJob[key]
			if l == nil {
				if l, err = newLead(ticket.GetSecret(), patience); err != nil {
					return nil, err
				}
				byJob[key], leads = l, append(leads, l)
			}
			own := ticket.GetPlaces()[0]
			process, _ := launch.Inspect(pid) // if it has just ended, asking it will tell
			l.processes[own.GetName()] = status.Process{Host: host, PID: pid, Program: control.Printable(process.Name)}
			l.places, further[l] = append(l.places, own), append(further[l], ticket.GetPlaces()[1:]...)
			for _, place := range ticket.GetPlaces() {
				l.sizes[place.GetName()] = int(ticket.GetSize())
			}
		}
	}
	for l, places := range further {
		l.places = append(l.places, places...)
	}
	switch {
	case len(leads) > 0:
		return leads, nil
	case elsewhere != 0:
		return nil, fmt.Errorf("the job is in another network namespace, such as a container's: run goccl status in there, "+
			"or through nsenter --net --target %d", elsewhere)
	case root != 0:
		return nil, fmt.Errorf("neither process %d nor any below it is a rank of a job", root)
	}
	return nil, errNoJob
}

func newLead(secret []byte, patience time.Duration) (*lead, error) {
	inspector, err := control.NewInspector(secret, patience)
	return &lead{inspector: inspector, sizes: map[string]int{}, processes: map[string]status.Process{}}, err
}

func leadOfSecret(secret []byte, address string, patience time.Duration) (*lead, error) {
	l, err := newLead(secret, patience)
	if err != nil {
		return nil, err
	}
	if address != "" {
		l.places = []*pb.Place{{Rank: -1, Addresses: []string{address}}}
		return l, nil
	}
	if l.places, err = l.inspector.Nearby(); err == nil && len(l.places) == 0 {
		err = errors.New("no job on this host has that secret: check the ID, or GOCCL_TOKEN and --job-id; from another host, add --address")
	}
	return l, err
}

func networkOf(process string) string {
	namespace, _ := os.Readlink("/proc/" + process + "/ns/net")
	return namespace
}

// processesUnder is ascending. Even root gets only its own processes unasked:
// another user's ticket would have it call addresses of that user's choice.
func processesUnder(root int) ([]int, error) {
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return nil, err
	}
	var own []int
	children := map[int][]int{}
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		if info, err := entry.Info(); err == nil && int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid() {
			own = append(own, pid)
		}
		if process, err := launch.Inspect(pid); err == nil {
			children[process.Parent] = append(children[process.Parent], pid)
		}
	}
	if root == 0 {
		slices.Sort(own)
		return own, nil
	}
	if _, err := launch.Inspect(root); err != nil {
		return nil, fmt.Errorf("there is no process %d", root)
	}
	pids := []int{root}
	for i := 0; i < len(pids); i++ {
		pids = append(pids, children[pids[i]]...)
		delete(children, pids[i])
	}
	slices.Sort(pids)
	return pids, nil
}
