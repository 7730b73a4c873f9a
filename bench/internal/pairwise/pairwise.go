// Package pairwise picks few combinations of factors that still hold every pair of their levels.
package pairwise

import "slices"

// Product returns every row that starts with one of rows and goes on with a level,
// from 0, of each further factor. The factors are given by their numbers of levels.
func Product(rows [][]int, factors ...int) [][]int {
	for _, levels := range factors {
		longer := make([][]int, 0, len(rows)*levels)
		for _, row := range rows {
			for level := range levels {
				longer = append(longer, append(slices.Clip(row), level))
			}
		}
		rows = longer
	}
	return rows
}

// Cover returns some of rows, such that two levels that meet in any row meet in one of these.
// It takes the row that adds the most pairs, again and again, and of equals the first.
func Cover(rows [][]int) (chosen [][]int) {
	if len(rows) == 0 {
		return nil
	}
	factors, levels := len(rows[0]), 0
	for _, row := range rows {
		levels = max(levels, slices.Max(row)+1)
	}
	covered := make([]bool, factors*levels*factors*levels)
	uncovered := func(row []int, cover bool) (count int) {
		for i, a := range row {
			for j, b := range row[:i] {
				if pair := &covered[((i*levels+a)*factors+j)*levels+b]; !*pair {
					*pair, count = cover, count+1
				}
			}
		}
		return count
	}
	// A row's gain only falls, so an old figure bounds it.
	gains := slices.Repeat([]int{factors * factors}, len(rows))
	for {
		best, most := 0, 0
		for i, row := range rows {
			if gains[i] <= most {
				continue
			}
			if gains[i] = uncovered(row, false); gains[i] > most {
				best, most = i, gains[i]
			}
		}
		if most == 0 {
			return chosen
		}
		uncovered(rows[best], true)
		chosen = append(chosen, rows[best])
	}
}
