package launch

import (
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

const (
	secretSize = 32
	maxKeySize = 4096
)

func randomSecret() []byte {
	secret := make([]byte, secretSize)
	_, _ = rand.Read(secret) // never fails
	return secret
}

// jobSecret derives a job's secret from the token, or else from the user's key.
func jobSecret(token, home, jobID string) ([]byte, error) {
	if token == "" {
		var err error
		if token, err = userKey(home); err != nil {
			return nil, fmt.Errorf("GOCCL_TOKEN is not set and the key file cannot be used: %w", err)
		}
	}
	return hkdf.Key(sha256.New, []byte(token), nil, "goccl job "+jobID, secretSize)
}

// userKey returns the text of ~/.goccl/key, which it makes on first use.
func userKey(home string) (string, error) {
	if home == "" {
		return "", errors.New("HOME is not set")
	}
	path := filepath.Join(home, ".goccl", "key")
	key, err := readKey(path)
	if !errors.Is(err, fs.ErrNotExist) {
		return key, err
	}
	if err := createKey(path); err != nil {
		return "", err
	}
	return readKey(path)
}

func readKey(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return "", err
	}
	if info.Mode().Perm()&0o077 != 0 {
		return "", fmt.Errorf("%s is open to other users: chmod 600 it", path)
	}
	data, err := io.ReadAll(io.LimitReader(f, maxKeySize+1))
	if err != nil {
		return "", err
	}
	key := strings.TrimSpace(string(data))
	if key == "" || len(data) > maxKeySize {
		return "", fmt.Errorf("%s is empty or over %d bytes: delete it to get a new key", path, maxKeySize)
	}
	return key, nil
}

// createKey publishes a finished file with link(2), which never replaces one
// and is atomic on NFS too. Ranks that race all read the winner's key.
func createKey(path string) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	f, err := os.CreateTemp(dir, "key-*")
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(f, "%x\n", randomSecret())
	if err = errors.Join(err, f.Sync(), f.Close()); err == nil {
		if err = os.Link(f.Name(), path); errors.Is(err, fs.ErrExist) {
			err = nil
		}
	}
	return errors.Join(err, os.Remove(f.Name()))
}
