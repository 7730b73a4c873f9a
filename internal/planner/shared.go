package planner

import (
	"sync"

	"github.com/goccl/goccl/internal/shared"
	"github.com/goccl/goccl/plan"
)

var joined shared.Table[Job]

// SharedJob is NewJob for ranks that have joined. Those of one process get the same
// Job, and price host plans once between them, so all must give ForHost a like wiring.
// No other job may ever have the same name.
func SharedJob(name string, members func() ([]Member, error)) (*Job, error) {
	return joined.Get(name, func() (*Job, error) {
		list, err := members()
		if err != nil {
			return nil, err
		}
		j, err := NewJob(list)
		if err == nil {
			j.hostPrices = &priceList{priced: map[uint64]*Option{}}
		}
		return j, err
	})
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
