// Package shared lets the ranks of one process build a large read-only value once.
package shared

import (
	"runtime"
	"sync"
	"weak"
)

// Table holds values for as long as anyone else does. The zero value is empty.
type Table[T any] struct {
	mu     sync.Mutex
	values map[string]weak.Pointer[T]
}

// Get returns the value of that name, which it builds if there is none.
func (t *Table[T]) Get(name string, build func() (*T, error)) (*T, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if value := t.values[name].Value(); value != nil {
		return value, nil
	}
	value, err := build()
	if err != nil {
		return nil, err
	}
	if t.values == nil {
		t.values = map[string]weak.Pointer[T]{}
	}
	t.values[name] = weak.Make(value)
	runtime.AddCleanup(value, t.forget, name)
	return value, nil
}

func (t *Table[T]) forget(name string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.values[name].Value() == nil {
		delete(t.values, name)
	}
}
