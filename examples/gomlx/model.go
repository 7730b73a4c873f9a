package main

import (
	"crypto/sha256"
	"slices"

	"github.com/gomlx/gomlx/backends/simplego"
	"github.com/gomlx/gomlx/pkg/core/dtypes"
	"github.com/gomlx/gomlx/pkg/core/graph"
	"github.com/gomlx/gomlx/pkg/core/shapes"
	"github.com/gomlx/gomlx/pkg/core/tensors"
	"github.com/gomlx/gomlx/pkg/ml/context"
	"github.com/gomlx/gomlx/pkg/ml/layers"
	"github.com/gomlx/gomlx/pkg/ml/train"
	"github.com/gomlx/gomlx/pkg/ml/train/losses"
	"github.com/gomlx/gomlx/pkg/ml/train/optimizers"

	"github.com/goccl/goccl/examples/internal/images"
)

// model is plain GoMLX, and knows nothing of ranks. Its training step is cut in two
// graphs, so that the gradients can be averaged in between.
type model struct {
	classes int
	// state is what else a step changes: Adam's moments and counters.
	weights, state []*context.Variable

	gradients *context.Exec // images and labels to the loss, and then a gradient for each of weights
	update    *context.Exec // takes those gradients
	evaluate  *context.Exec // images and labels to the share that is right
}

func newModel(data images.Data, seed int64) (*model, error) {
	backend, err := simplego.New("")
	if err != nil {
		return nil, err
	}
	m, scope := &model{classes: data.Classes}, context.New().Checked(false)
	m.gradients = context.MustNewExec(backend, scope, m.gradientsGraph)
	m.update = context.MustNewExec(backend, scope, m.updateGraph)
	m.evaluate = context.MustNewExec(backend, scope, m.evaluateGraph)
	if err := scope.SetRNGStateFromSeed(seed); err != nil {
		return nil, err
	}

	// GoMLX makes variables as it builds a graph that uses them. This one is never run.
	g := graph.NewGraph(backend, "variables")
	defer g.Finalize()
	x, labels := graph.Zeros(g, shapes.Make(dtypes.Float32, 1, data.Train.Width())), graph.Zeros(g, shapes.Make(dtypes.Int32, 1, 1))
	m.updateGraph(scope, m.gradientsGraph(scope, x, labels)[1:])
	for v := range scope.IterVariables() {
		if v.Trainable {
			m.weights = append(m.weights, v)
		} else if v.Name() != context.RNGStateVariableName { // dropout should differ by rank
			m.state = append(m.state, v)
		}
	}
	return m, scope.InitializeVariables(backend, nil)
}

func (m *model) logits(scope *context.Context, x *graph.Node) *graph.Node {
	x = graph.MaxScalar(layers.DenseWithBias(scope.In("hidden"), x, 128), 0)
	return layers.DenseWithBias(scope.In("output"), x, m.classes)
}

func (m *model) gradientsGraph(scope *context.Context, x, labels *graph.Node) []*graph.Node {
	loss := graph.ReduceAllMean(losses.SparseCategoricalCrossEntropyLogits([]*graph.Node{labels}, []*graph.Node{m.logits(scope, x)}))
	return append([]*graph.Node{loss}, scope.BuildTrainableVariablesGradientsGraph(loss)...)
}

func (m *model) updateGraph(scope *context.Context, gradients []*graph.Node) {
	for _, v := range m.weights {
		v.ValueGraph(gradients[0].Graph()) // an optimiser sees only the variables that its graph uses
	}
	adam := optimizers.Adam().LearningRate(0.002).Done().(train.OptimizeWithGradients)
	adam.UpdateGraphWithGradients(scope, gradients, dtypes.Float32)
}

func (m *model) evaluateGraph(scope *context.Context, x, labels *graph.Node) *graph.Node {
	right := graph.Equal(graph.ArgMax(m.logits(scope, x), -1, dtypes.Int32), graph.Squeeze(labels, -1))
	return graph.ReduceAllMean(graph.ConvertDType(right, dtypes.Float32))
}

func inputs(set images.Set, chosen []int) []any {
	x, labels := set.Append(nil, nil, chosen)
	return []any{tensors.FromFlatDataAndDimensions(x, len(chosen), set.Width()), tensors.FromFlatDataAndDimensions(labels, len(chosen), 1)}
}

func (m *model) accuracy(set images.Set) (float32, error) {
	share, err := m.evaluate.Exec1(inputs(set, set.All())...)
	if err != nil {
		return 0, err
	}
	return tensors.ToScalar[float32](share), nil
}

func (m *model) variables() []*context.Variable { return slices.Concat(m.weights, m.state) }

func (m *model) hash() ([]byte, error) {
	h := sha256.New()
	for _, v := range m.variables() {
		if err := v.MustValue().ConstBytes(func(data []byte) { h.Write(data) }); err != nil {
			return nil, err
		}
	}
	return h.Sum(nil), nil
}
