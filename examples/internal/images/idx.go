package images

import (
	"bufio"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
)

// Load reads a folder of MNIST's four IDX files, or generates data if dir is empty.
func Load(dir string) (d Data, err error) {
	if dir == "" {
		return Generate(), nil
	}
	if info, err := os.Stat(dir); err != nil {
		return d, err
	} else if !info.IsDir() {
		return d, fmt.Errorf("%s is not a folder; name the one that holds the four IDX files", dir)
	}
	if d.Train, err = loadSet(dir, "train"); err != nil {
		return d, err
	}
	if d.Test, err = loadSet(dir, "t10k"); err != nil {
		return d, err
	}
	if d.Train.Rows != d.Test.Rows || d.Train.Columns != d.Test.Columns {
		return d, fmt.Errorf("%s: the training images are %dx%d, but the test images are %dx%d", dir, d.Train.Rows, d.Train.Columns, d.Test.Rows, d.Test.Columns)
	}
	d.Classes = int(max(slices.Max(d.Train.Labels), slices.Max(d.Test.Labels))) + 1
	return d, nil
}

func loadSet(dir, name string) (Set, error) {
	shape, pixels, err := loadFile(dir, name+"-images", 3)
	if err != nil {
		return Set{}, err
	}
	_, labels, err := loadFile(dir, name+"-labels", 1)
	if err == nil && len(labels) != shape[0] {
		err = fmt.Errorf("%s: there are %d %s images, but %d labels", dir, shape[0], name, len(labels))
	}
	return Set{shape[1], shape[2], pixels, labels}, err
}

// loadFile knows both spellings, and the folders that torchvision and some archivers make.
func loadFile(dir, stem string, dimensions int) (shape []int, data []byte, err error) {
	dashed, dotted := fmt.Sprintf("%s-idx%d-ubyte", stem, dimensions), fmt.Sprintf("%s.idx%d-ubyte", stem, dimensions)
	for _, folder := range []string{".", "raw", dashed} {
		for _, name := range []string{dashed, dotted, dashed + ".gz", dotted + ".gz"} {
			path := filepath.Join(dir, folder, name)
			info, err := os.Stat(path)
			if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) || err == nil && info.IsDir() {
				continue
			}
			file, err := os.Open(path)
			if err != nil {
				return nil, nil, err
			}
			defer file.Close()
			if shape, data, err = decode(file, dimensions); err != nil {
				err = fmt.Errorf("%s: %w", path, err)
			}
			return shape, data, err
		}
	}
	return nil, nil, fmt.Errorf("%s has no %s or %s, with or without .gz", dir, dashed, dotted)
}

// decode goes by the contents, since browsers unpack files without renaming them.
func decode(file io.Reader, dimensions int) (shape []int, data []byte, err error) {
	const unsignedByte, maxBytes = 0x08, 1 << 40
	r := bufio.NewReader(file)
	if magic, _ := r.Peek(2); string(magic) == "\x1f\x8b" {
		unzipped, err := gzip.NewReader(r)
		if err != nil {
			return nil, nil, fmt.Errorf("damaged gzip header: %w", err)
		}
		r = bufio.NewReader(unzipped)
	}
	header := make([]byte, 4+4*dimensions)
	n, err := io.ReadFull(r, header)
	switch {
	case n >= 4 && (header[0] != 0 || header[1] != 0):
		return nil, nil, fmt.Errorf("not an IDX file: it starts with %q", header[:n])
	case n >= 4 && header[2] != unsignedByte:
		return nil, nil, fmt.Errorf("the elements have IDX type %#02x, and only unsigned bytes (0x08) are supported", header[2])
	case n >= 4 && int(header[3]) != dimensions:
		return nil, nil, fmt.Errorf("it has %d dimensions, not %d; are images and labels swapped?", header[3], dimensions)
	case err != nil:
		return nil, nil, fmt.Errorf("cut short within the IDX header: %w", err)
	}
	for i := range dimensions {
		shape = append(shape, int(binary.BigEndian.Uint32(header[4+4*i:])))
	}
	size := 1
	for _, n := range shape {
		if n == 0 || n > maxBytes/size {
			return nil, nil, fmt.Errorf("the header gives the unusable shape %v", shape)
		}
		size *= n
	}
	// Memory grows with what is there, not with what the header claims. Reading to the end checks gzip's sum.
	data, err = io.ReadAll(io.LimitReader(r, int64(size)+1))
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF) || err == nil && len(data) < size:
		err = fmt.Errorf("cut short, after %d of the %d bytes of shape %v", len(data), size, shape)
	case err != nil:
		err = fmt.Errorf("damaged: %w", err)
	case len(data) > size:
		err = fmt.Errorf("it has more than the %d bytes of shape %v", size, shape)
	}
	return shape, data, err
}
