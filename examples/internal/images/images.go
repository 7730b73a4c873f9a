// Package images gives the examples labelled images, from IDX files or generated.
package images

import "math/rand/v2"

// Set is grey images of one size, and their classes.
type Set struct {
	Rows, Columns  int
	Pixels, Labels []uint8
}

// Len returns the number of images.
func (s Set) Len() int { return len(s.Labels) }

// Width returns the number of pixels in an image.
func (s Set) Width() int { return s.Rows * s.Columns }

// Append adds the chosen images to x, with pixels from 0 to 1, and their classes to y.
func (s Set) Append(x []float32, y []int32, chosen []int) ([]float32, []int32) {
	for _, i := range chosen {
		for _, pixel := range s.Pixels[i*s.Width():][:s.Width()] {
			x = append(x, float32(pixel)*(1.0/255))
		}
		y = append(y, int32(s.Labels[i]))
	}
	return x, y
}

// All returns the index of every image.
func (s Set) All() []int {
	all := make([]int, s.Len())
	for i := range all {
		all[i] = i
	}
	return all
}

// Data is what a classifier learns from and is tested on.
type Data struct {
	Train, Test Set
	Classes     int
}

// Generate returns the same data on every call: ten faint patterns under noise.
func Generate() Data {
	const side, classes, signal = 12, 10, 80
	random := rand.New(rand.NewPCG(1, 2))
	var patterns [classes][side * side]int
	for class := range patterns {
		for i := range patterns[class] {
			patterns[class][i] = random.IntN(signal)
		}
	}
	draw := func(count int) Set {
		s := Set{Rows: side, Columns: side}
		for range count {
			class := random.IntN(classes)
			s.Labels = append(s.Labels, uint8(class))
			for _, level := range patterns[class] {
				s.Pixels = append(s.Pixels, uint8(level+random.IntN(256-signal)))
			}
		}
		return s
	}
	return Data{draw(10_000), draw(2000), classes}
}
