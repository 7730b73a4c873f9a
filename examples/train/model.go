package main

import (
	"math"
	"math/rand/v2"
	"slices"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/blas32"
)

// model is a multi-layer perceptron with ReLU, softmax and cross-entropy. It knows nothing of ranks.
type model struct {
	widths []int
	// Layer l has its weights, by input and then output, at 2l and its biases at 2l+1.
	values, grads, velocity [][]float32
	// These are by layer and then example. Layer l turns outputs[l] into outputs[l+1],
	// and deltas are the loss's gradient by outputs.
	outputs, deltas [][]float32
	labels          []int32
}

// newModel leaves the gradients to the caller.
func newModel(widths []int, seed uint64) *model {
	m := &model{widths: widths, outputs: make([][]float32, len(widths)), deltas: make([][]float32, len(widths))}
	random := rand.New(rand.NewPCG(seed, 0))
	for l, out := range widths[1:] {
		weights := make([]float32, widths[l]*out)
		for i := range weights {
			weights[i] = float32(random.NormFloat64() * math.Sqrt(2/float64(widths[l])))
		}
		m.values = append(m.values, weights, make([]float32, out))
		m.velocity = append(m.velocity, make([]float32, len(weights)), make([]float32, out))
	}
	return m
}

func matrix(data []float32, columns int) blas32.General {
	return blas32.General{Rows: len(data) / columns, Cols: columns, Stride: columns, Data: data}
}

func resized(s []float32, n int) []float32 { return slices.Grow(s[:0], n)[:n] }

// score sums over examples.
type score struct{ examples, right, loss float64 }

func (s *score) add(t score) { *s = score{s.examples + t.examples, s.right + t.right, s.loss + t.loss} }

// forward takes the examples in outputs[0] and labels.
func (m *model) forward() (s score) {
	n, last := len(m.labels), len(m.widths)-1
	for l, out := range m.widths[1:] {
		y := resized(m.outputs[l+1], n*out)
		for row := range slices.Chunk(y, out) {
			copy(row, m.values[2*l+1])
		}
		blas32.Gemm(blas.NoTrans, blas.NoTrans, 1, matrix(m.outputs[l], m.widths[l]), matrix(m.values[2*l], out), 1, matrix(y, out))
		if m.outputs[l+1] = y; l+1 < last {
			for i, v := range y {
				y[i] = max(v, 0)
			}
		}
	}
	classes := m.widths[last]
	m.deltas[last] = resized(m.deltas[last], n*classes)
	for i, label := range m.labels {
		logits, delta := m.outputs[last][i*classes:][:classes], m.deltas[last][i*classes:][:classes]
		top, sum := slices.Max(logits), 0.0
		for _, v := range logits {
			sum += math.Exp(float64(v - top))
		}
		for class, v := range logits {
			delta[class] = float32(math.Exp(float64(v-top)) / sum / float64(n))
		}
		delta[label] -= 1 / float32(n)
		s.add(score{examples: 1, loss: math.Log(sum) - float64(logits[label]-top)})
		if slices.Index(logits, top) == int(label) {
			s.right++
		}
	}
	return s
}

// backward sets the gradients of the mean loss, and reports each as soon as it is complete.
func (m *model) backward(ready func(int)) {
	for l := len(m.widths) - 2; l >= 0; l-- {
		in, out := m.widths[l], m.widths[l+1]
		x, delta, biases := m.outputs[l], m.deltas[l+1], m.grads[2*l+1]
		clear(biases)
		for row := range slices.Chunk(delta, out) {
			for i, v := range row {
				biases[i] += v
			}
		}
		ready(2*l + 1)
		blas32.Gemm(blas.Trans, blas.NoTrans, 1, matrix(x, in), matrix(delta, out), 0, matrix(m.grads[2*l], out))
		ready(2 * l)
		if l == 0 {
			return
		}
		m.deltas[l] = resized(m.deltas[l], len(x))
		blas32.Gemm(blas.NoTrans, blas.Trans, 1, matrix(delta, out), matrix(m.values[2*l], out), 0, matrix(m.deltas[l], in))
		for i, v := range x {
			if v == 0 {
				m.deltas[l][i] = 0
			}
		}
	}
}

// descend is stochastic gradient descent with momentum.
func (m *model) descend(rate float32) {
	const momentum, negligible = 0.9, 0x1p-100
	for p, values := range m.values {
		grads, velocity := m.grads[p][:len(values)], m.velocity[p][:len(values)]
		for i := range values {
			// Without the offset, that of a dead unit would decay into denormals, which are slow.
			velocity[i] = momentum*velocity[i] + grads[i] + negligible
			values[i] -= rate * velocity[i]
		}
	}
}
