// Package keys turns a shared secret into mutual TLS. Both ends derive one key pair,
// and each accepts only a peer that proves it holds that pair.
package keys

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"math/big"
	"slices"
)

// ErrWrongSecret ends a handshake with a peer that derived another pair.
var ErrWrongSecret = errors.New("it holds a different secret: give every rank the same GOCCL_TOKEN " +
	"or key file, and give each job an address of its own")

// Keys is what a secret yields.
type Keys struct {
	// Label stands for the secret where others can see it.
	Label string

	public      ed25519.PublicKey
	certificate tls.Certificate
}

// Derive returns the same keys for the same secret.
func Derive(secret []byte) (*Keys, error) {
	const labelBytes = 16
	material, err := hkdf.Key(sha256.New, secret, nil, "goccl tls", ed25519.SeedSize+labelBytes)
	if err != nil {
		return nil, err
	}
	private := ed25519.NewKeyFromSeed(material[:ed25519.SeedSize])
	public := ed25519.PublicKey(private[ed25519.SeedSize:])
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		return nil, err
	}
	return &Keys{
		Label:       hex.EncodeToString(material[ed25519.SeedSize:]),
		public:      public,
		certificate: tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private},
	}, nil
}

func (k *Keys) base() *tls.Config {
	return &tls.Config{
		MinVersion:                  tls.VersionTLS13,
		CurvePreferences:            []tls.CurveID{tls.CurveP256}, // the fastest in Go
		NextProtos:                  []string{"h2"},               // gRPC insists
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
		VerifyConnection: func(s tls.ConnectionState) error {
			if len(s.PeerCertificates) == 0 || !k.public.Equal(s.PeerCertificates[0].PublicKey) {
				return ErrWrongSecret
			}
			return nil
		},
	}
}

// Server answers only to names, so that a caller whose address leads to some other
// rank finds out during the handshake and can try its next address.
func (k *Keys) Server(names ...string) *tls.Config {
	c := k.base()
	c.ClientAuth = tls.RequireAnyClientCert
	c.GetCertificate = func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		if !slices.Contains(names, hello.ServerName) {
			return nil, errors.New("the caller wants another listener")
		}
		return &k.certificate, nil
	}
	return c
}

// Client calls the server of that name.
func (k *Keys) Client(name string) *tls.Config {
	c := k.base()
	c.ServerName = name
	c.Certificates = []tls.Certificate{k.certificate}
	c.InsecureSkipVerify = true //nolint:gosec // VerifyConnection pins the key; there is no chain.
	return c
}
