package plan_test

import (
	"fmt"

	"github.com/goccl/goccl/plan"
)

func ExampleVerify() {
	const ranks = 3
	plans := make([]*plan.Plan, ranks)
	for rank := range plans {
		plans[rank] = plan.TwoShot(rank, ranks)
	}
	shape := plan.NewShape(1000, plans[0].Blocks, 128, 1)
	fmt.Println(plan.Verify(plans, shape, plan.VerifyOptions{Collective: plan.AllReduce}))

	plans[1], plans[2] = plans[2], plans[1]
	fmt.Println(plan.Verify(plans, shape, plan.VerifyOptions{Collective: plan.AllReduce}) != nil)
	// Output:
	// <nil>
	// true
}
