package planner

import (
	"runtime"
	"sync"
	"weak"

	"github.com/goccl/goccl/plan"
)

// joined holds, for as long as any rank uses them, the jobs that have ranks in this process.
var joined = struct {
	sync.Mutex
	jobs map[string]weak.Pointer[Job]
}{jobs: map[string]weak.Pointer[Job]{}}

// SharedJob is NewJob for ranks that have joined. Those of one process get the same
// Job, and price host plans once between them, so all must give ForHost a like wiring.
// No other job may ever have the same name.
func SharedJob(name string, members func() ([]Member, error)) (*Job, error) {
	joined.Lock()
	defer joined.Unlock()
	if j := joined.jobs[name].Value(); j != nil {
		return j, nil
	}
	list, err := members()
	if err != nil {
		return nil, err
	}
	j, err := NewJob(list)
	if err != nil {
		return nil, err
	}
	j.hostPrices = &priceList{priced: map[uint64]*Option{}}
	joined.jobs[name] = weak.Make(j)
	runtime.AddCleanup(j, func(name string) {
		joined.Lock()
		defer joined.Unlock()
		if joined.jobs[name].Value() == nil {
			delete(joined.jobs, name)
		}
	}, name)
	return j, nil
}

type priceList struct {
	sync.Mutex
	priced map[uint64]*Option // by ID
}

// priceOnce is price, unless another rank of the process has done the work.
func (p *Planner) priceOnce(o *Option, c plan.Collective, a algorithm) {
	list := p.model.hostPrices
	if list == nil || p.model.device {
		p.price(o, c, a)
		return
	}
	list.Lock()
	defer list.Unlock()
	if first := list.priced[o.ID]; first != nil {
		o.Name, o.tariff = first.Name, first.tariff
		return
	}
	p.price(o, c, a)
	list.priced[o.ID] = &Option{Name: o.Name, tariff: o.tariff}
}
