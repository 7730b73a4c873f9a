package images

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
)

func idx(data []byte, shape ...uint32) []byte {
	file := []byte{0, 0, 8, byte(len(shape))}
	for _, n := range shape {
		file = binary.BigEndian.AppendUint32(file, n)
	}
	return append(file, data...)
}

func zipped(t *testing.T, data []byte) []byte {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	if _, err := w.Write(data); errors.Join(err, w.Close()) != nil {
		t.Fatal(err)
	}
	return out.Bytes()
}

var small = Data{
	Train:   Set{1, 2, []byte{1, 2, 3, 4, 5, 255}, []byte{0, 2, 1}},
	Test:    Set{1, 2, []byte{7, 8}, []byte{3}},
	Classes: 4,
}

const trainImages, testImages, testLabels = "train-images-idx3-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"

// folder writes the small data, as change would have each file; nil leaves it out.
func folder(t *testing.T, change func(name string, data []byte) (string, []byte)) string {
	dir := t.TempDir()
	for name, data := range map[string][]byte{
		trainImages: idx(small.Train.Pixels, 3, 1, 2), "train-labels-idx1-ubyte": idx(small.Train.Labels, 3),
		testImages: idx(small.Test.Pixels, 1, 1, 2), testLabels: idx(small.Test.Labels, 1),
	} {
		if name, data = change(name, data); data != nil {
			path := filepath.Join(dir, name)
			if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, data, 0o600)); err != nil {
				t.Fatal(err)
			}
		}
	}
	return dir
}

func TestLoadsFilesAsPeopleHaveThem(t *testing.T) {
	dotted := func(name string) string { return strings.Replace(name, "-idx", ".idx", 1) }
	for style, change := range map[string]func(string, []byte) (string, []byte){
		"plain":             func(n string, d []byte) (string, []byte) { return n, d },
		"gzipped":           func(n string, d []byte) (string, []byte) { return n + ".gz", zipped(t, d) },
		"dotted":            func(n string, d []byte) (string, []byte) { return dotted(n), d },
		"dotted, gzipped":   func(n string, d []byte) (string, []byte) { return dotted(n) + ".gz", zipped(t, d) },
		"unpacked, as .gz":  func(n string, d []byte) (string, []byte) { return n + ".gz", d },
		"gzipped, not .gz":  func(n string, d []byte) (string, []byte) { return n, zipped(t, d) },
		"torchvision":       func(n string, d []byte) (string, []byte) { return "raw/" + n, d },
		"a folder for each": func(n string, d []byte) (string, []byte) { return n + "/" + dotted(n), d },
	} {
		if got, err := Load(folder(t, change)); err != nil || !reflect.DeepEqual(got, small) {
			t.Errorf("%s: %v, %v", style, got, err)
		}
	}
	x, y := small.Train.Append(nil, nil, []int{2})
	if len(x) != 2 || x[1] != 1 || !slices.Equal(y, []int32{1}) {
		t.Errorf("the last image is %v, of class %v", x, y)
	}
}

func TestBrokenFilesAreNamed(t *testing.T) {
	good := idx(small.Train.Pixels, 3, 1, 2)
	packed := zipped(t, good)
	flipped := slices.Clone(packed)
	flipped[len(flipped)-6] ^= 1
	for _, c := range []struct {
		file string
		data []byte
		want string
	}{
		{testLabels, nil, "has no t10k-labels-idx1-ubyte or t10k-labels.idx1-ubyte"},
		{trainImages, []byte{}, trainImages + ": cut short within the IDX header"},
		{trainImages, []byte("<!DOCTYPE html><html>"), `not an IDX file: it starts with "<!DOCTYPE`},
		{trainImages, good[:len(good)-1], "cut short, after 5 of the 6 bytes"},
		{trainImages, append(slices.Clone(good), 0), "more than the 6 bytes"},
		{trainImages, packed[:len(packed)-3], "cut short"},
		{trainImages, packed[:4], "damaged gzip header"},
		{trainImages, flipped, "invalid checksum"},
		{trainImages, idx(small.Train.Labels, 3), "swapped"},
		{trainImages, []byte{0, 0, 0x0d, 3}, "type 0x0d"},
		{trainImages, idx(nil, 0, 1, 2), "unusable shape [0 1 2]"},
		{trainImages, idx(nil, 1<<32-1, 1<<32-1, 1<<32-1), "unusable shape"},
		{trainImages, idx(nil, 1<<30, 28, 28), "cut short, after 0"},
		{testLabels, idx([]byte{1, 2}, 2), "1 t10k images, but 2 labels"},
		{testImages, idx([]byte{1, 2}, 1, 2, 1), "are 1x2, but the test images are 2x1"},
	} {
		_, err := Load(folder(t, func(name string, data []byte) (string, []byte) {
			if name == c.file {
				return name, c.data
			}
			return name, data
		}))
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
	for dir, want := range map[string]string{"idx.go": "is not a folder", "absent": "no such file"} {
		if _, err := Load(dir); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
