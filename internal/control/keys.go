package control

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
)

var errWrongSecret = errors.New("it holds a different secret: give every rank the same GOCCL_TOKEN " +
	"or key file, and give each job an address of its own")

// keys is what the job's secret yields. All ranks derive one key pair, and each end of
// a connection accepts only a peer that proves it holds that pair.
type keys struct {
	public      ed25519.PublicKey
	certificate tls.Certificate
	socket      string // where a job without an address meets; visible to other users
}

func deriveKeys(secret []byte) (*keys, error) {
	const socketBytes = 16
	material, err := hkdf.Key(sha256.New, secret, nil, "goccl control plane", ed25519.SeedSize+socketBytes)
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
	return &keys{
		public:      public,
		certificate: tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private},
		socket:      socketName(hex.EncodeToString(material[ed25519.SeedSize:])),
	}, nil
}

// socketName places name in the abstract namespace, where nothing outlives a process.
func socketName(name string) string { return "@goccl-" + name }

func (k *keys) baseTLS() *tls.Config {
	return &tls.Config{
		MinVersion:             tls.VersionTLS13,
		CurvePreferences:       []tls.CurveID{tls.X25519},
		NextProtos:             []string{"h2"},
		SessionTicketsDisabled: true,
		VerifyConnection: func(s tls.ConnectionState) error {
			if len(s.PeerCertificates) == 0 || !k.public.Equal(s.PeerCertificates[0].PublicKey) {
				return errWrongSecret
			}
			return nil
		},
	}
}

// serverTLS answers only to name, so that a caller whose address leads to some other
// rank finds out during the handshake and can try its next address.
func (k *keys) serverTLS(name string) *tls.Config {
	c := k.baseTLS()
	c.ClientAuth = tls.RequireAnyClientCert
	c.GetCertificate = func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		if hello.ServerName != name {
			return nil, errors.New("the caller wants another listener")
		}
		return &k.certificate, nil
	}
	return c
}

func (k *keys) clientTLS(name string) *tls.Config {
	c := k.baseTLS()
	c.ServerName = name
	c.Certificates = []tls.Certificate{k.certificate}
	c.InsecureSkipVerify = true //nolint:gosec // VerifyConnection pins the key; there is no chain.
	return c
}
