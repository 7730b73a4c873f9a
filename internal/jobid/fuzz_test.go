package jobid

import "testing"

func FuzzParse(f *testing.F) {
	f.Add(Parts{Secret: [32]byte{1}, Host: 2, Address: "node1:29500"}.Text())
	f.Add([]byte(" " + prefix + "AAAA\r\n"))
	f.Fuzz(func(t *testing.T, text []byte) {
		// The fuzzer cannot make a checksum, so its text also serves as an address.
		made := Parts{Address: string(text[:min(len(text), MaxLen/2)])}
		if parsed, err := Parse(made.Text()); parsed != made {
			t.Fatalf("%+v has come back as %+v: %v", made, parsed, err)
		}
		if parsed, err := Parse(text); err == nil {
			if again, err := Parse(parsed.Text()); again != parsed {
				t.Fatalf("%+v has come back as %+v: %v", parsed, again, err)
			}
		}
	})
}
