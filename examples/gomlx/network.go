package main

import (
	"crypto/sha256"
	"slices"
	"strings"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/gobackend"
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/layers"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	"github.com/goccl/goccl/examples/internal/images"
)

// network is plain GoMLX, and knows nothing of ranks. Its training step is cut in two
// graphs, so that the gradients can be averaged in between.
type network struct {
	classes int
	// state is what else a step changes: Adam's moments and counters.
	weights, state []*model.Variable

	gradients *model.Exec // images and labels to the loss, and then a gradient for each of weights
	update    *model.Exec // takes those gradients
	evaluate  *model.Exec // images and labels to the share that is right
}

func newNetwork(data images.Data, seed int64) (*network, error) {
	backend, err := gobackend.New("")
	if err != nil {
		return nil, err
	}
	n, store := &network{classes: data.Classes}, model.NewStore()
	n.gradients = model.MustNewExec(backend, store, n.gradientsGraph)
	n.update = model.MustNewExec(backend, store, n.updateGraph)
	n.evaluate = model.MustNewExec(backend, store, n.evaluateGraph)
	if err := store.SetRNGStateFromSeed(seed); err != nil {
		return nil, err
	}

	// GoMLX makes variables as it builds a graph that uses them. This one is never run.
	whole := model.MustNewExec(backend, store, func(scope *model.Scope, x, labels *graph.Node) {
		n.updateGraph(scope, n.gradientsGraph(scope, x, labels)[1:])
	})
	defer whole.Finalize()
	if _, err := whole.Compile(shapes.Make(dtypes.Float32, 1, data.Train.Width()), shapes.Make(dtypes.Int32, 1, 1)); err != nil {
		return nil, err
	}
	for v := range store.IterVariables() {
		if v.Trainable {
			n.weights = append(n.weights, v)
		} else if !strings.HasPrefix(v.Name(), model.RNGStateVariablePrefix) { // dropout should differ by rank
			n.state = append(n.state, v)
		}
	}
	return n, store.InitializeVariables(backend, nil)
}

func (n *network) logits(scope *model.Scope, x *graph.Node) *graph.Node {
	x = graph.MaxScalar(layers.NewDense(scope.In("hidden"), x, 128).WithBias(true).Done(), 0)
	return layers.NewDense(scope.In("output"), x, n.classes).WithBias(true).Done()
}

func (n *network) gradientsGraph(scope *model.Scope, x, labels *graph.Node) []*graph.Node {
	mean := graph.ReduceAllMean(loss.SparseCategoricalCrossEntropyLogits([]*graph.Node{labels}, []*graph.Node{n.logits(scope, x)}))
	return append([]*graph.Node{mean}, scope.BuildTrainableVariablesGradientsGraph(mean)...)
}

func (n *network) updateGraph(scope *model.Scope, gradients []*graph.Node) {
	for _, v := range n.weights {
		v.NodeValue(gradients[0].Graph()) // an optimiser sees only the variables that its graph uses
	}
	adam := optimizer.Adam().LearningRate(0.002).Done().(train.OptimizeWithGradients)
	adam.UpdateGraphWithGradients(scope, gradients, dtypes.Float32)
}

func (n *network) evaluateGraph(scope *model.Scope, x, labels *graph.Node) *graph.Node {
	right := graph.Equal(graph.ArgMax(n.logits(scope, x), -1, dtypes.Int32), graph.Squeeze(labels, -1))
	return graph.ReduceAllMean(graph.ConvertDType(right, dtypes.Float32))
}

func inputs(set images.Set, chosen []int) []any {
	x, labels := set.Append(nil, nil, chosen)
	return []any{tensors.FromFlatDataAndDimensions(x, len(chosen), set.Width()), tensors.FromFlatDataAndDimensions(labels, len(chosen), 1)}
}

func (n *network) accuracy(set images.Set) (float32, error) {
	share, err := n.evaluate.Call1(inputs(set, set.All())...)
	if err != nil {
		return 0, err
	}
	return tensors.ToScalar[float32](share), nil
}

func (n *network) variables() []*model.Variable { return slices.Concat(n.weights, n.state) }

func (n *network) hash() ([]byte, error) {
	h := sha256.New()
	for _, v := range n.variables() {
		if err := v.MustValue().ConstBytes(func(data []byte) { h.Write(data) }); err != nil {
			return nil, err
		}
	}
	return h.Sum(nil), nil
}
