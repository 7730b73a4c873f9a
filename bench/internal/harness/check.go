package harness

import "context"

// Check makes one call or group on fresh inputs, from a CUDA graph if asked, and
// returns how many of this rank's elements are wrong: in the output, or changed
// in an input that is not also output. All ranks call it together.
func (r *Rank) Check(ctx context.Context, c Case, graph bool) (int, error) {
	layout := c.Collective.Layout(r.shape(c))
	inputs := make([]data, c.calls())
	for call := range inputs {
		r.checks++ // so that what another call left in scratch memory is wrong
		inputs[call] = data{typ: c.Type, ranks: r.Size(), seed: r.checks}
		if c.Collective.Reduces {
			inputs[call].op = c.Op
		}
		if err := r.prepare(c, call, layout, inputs[call]); err != nil {
			return 0, err
		}
	}
	if err := r.callOnce(ctx, c, graph); err != nil {
		return 0, err
	}
	wrong := 0
	for call, d := range inputs {
		n, err := r.inspect(c, call, layout, d)
		if err != nil {
			return 0, err
		}
		wrong += n
	}
	return wrong, nil
}

func (r *Rank) input(l Layout) Result { return Result{l.Src, r.Rank(), l.Src.From} }

func (r *Rank) prepare(c Case, call int, layout Layout, d data) error {
	src, dst := r.windows(c, call)
	for _, result := range layout.Results {
		if c.InPlace && layout.Src.From <= result.From && result.To <= layout.Src.To {
			continue
		}
		if err := r.fill(dst, d, result, true); err != nil {
			return err
		}
	}
	return r.fill(src, d, r.input(layout), false)
}

func (r *Rank) inspect(c Case, call int, layout Layout, d data) (wrong int, err error) {
	src, dst := r.windows(c, call)
	for _, result := range layout.Results {
		n, err := r.compare(dst, d, result)
		if err != nil {
			return 0, err
		}
		wrong += n
	}
	if c.InPlace && len(layout.Results) > 0 {
		return wrong, nil
	}
	changed, err := r.compare(src, d, r.input(layout))
	return wrong + changed, err
}

func (r *Rank) callOnce(ctx context.Context, c Case, graph bool) error {
	m := Method{Iterations: 1}
	if graph {
		m.Replays = 1
	}
	_, err := r.newLoop(c, m).time(ctx)
	return err
}

// fill writes the elements of result, or as poison their complement, which is never right.
func (r *Rank) fill(m memory, d data, result Result, poison bool) error {
	elements := d.elements(result.Rank, result.Origin, result.To-result.From)
	for i := 0; poison && i < len(elements); i++ {
		elements[i] = ^elements[i]
	}
	return r.eachTile(m, result.Span, d.typ.Size(), elements, memory.store)
}

func (r *Rank) compare(m memory, d data, result Result) (wrong int, err error) {
	elements := d.elements(result.Rank, result.Origin, result.To-result.From)
	err = r.eachTile(m, result.Span, d.typ.Size(), elements, func(part memory, want []byte) error {
		got, err := part.load()
		if err == nil {
			wrong += countWrong(got, want, d.typ.Size(), d.slack(result.Rank))
		}
		return err
	})
	return wrong, err
}

// eachTile visits a span of m piece by piece, each with its share of the endlessly repeated elements.
func (r *Rank) eachTile(m memory, s Span, size int, elements []byte, visit func(memory, []byte) error) error {
	from, to := s.From*size, s.To*size
	tile := r.tile[:0]
	for len(tile) < to-from && len(tile)+len(elements) <= tileBytes {
		tile = append(tile, elements...)
	}
	for at := from; at < to; at += len(tile) {
		n := min(len(tile), to-at)
		if err := visit(m.slice(at, at+n), tile[:n]); err != nil {
			return err
		}
	}
	return nil
}
