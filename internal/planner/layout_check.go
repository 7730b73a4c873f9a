package planner

import (
	"errors"
	"slices"

	"github.com/goccl/goccl/ring"
)

// Check vets an open layout that another rank has sent for one of a job's hosts.
func (l *Layout) Check(j *Job, host int) error {
	seats := len(j.Hosts[host])
	visitsAll := func(order []int) bool { return slices.Equal(slices.Sorted(slices.Values(order)), ring.Identity(seats)) }
	if l == nil || len(l.Seats) != seats || len(l.Rings) == 0 || l.Networked != (len(j.Hosts) > 1) {
		return errors.New("it does not seat the host's ranks")
	}
	nics := len(l.machine.NICs)
	isNIC := func(i int) bool { return i >= 0 && i < nics || i == -1 && (!l.wired() || !l.Networked || nics == 0) }
	for _, tour := range l.Rings {
		if !visitsAll(tour.Seats) || !isNIC(tour.In) || !isNIC(tour.Out) {
			return errors.New("a ring does not fit the host")
		}
	}
	if slices.ContainsFunc(l.Chains, func(chain []int) bool { return !visitsAll(chain) }) {
		return errors.New("a chain does not fit the host")
	}
	owners := slices.Compact(slices.Sorted(slices.Values(l.Owners)))
	if len(owners) != len(l.Owners) || l.Networked && len(owners) == 0 || len(owners) > 0 && (owners[0] < 0 || owners[len(owners)-1] >= seats) {
		return errors.New("the shards' owners do not fit the host")
	}
	return nil
}
