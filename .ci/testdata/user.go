// User is the program of a module that has only just got goccl.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/goccl/goccl/comm"
)

func main() {
	ctx := context.Background()
	c, err := comm.Init(ctx)
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	sums := []float32{float32(c.Rank()), 1}
	if err := c.AllReduce(ctx, comm.Slice(sums), comm.Slice(sums), comm.Sum); err != nil {
		log.Fatal(err)
	}
	fmt.Println(sums)
}
