// Package status defines what a rank tells goccl status about itself. It travels as JSON.
package status

// Process is where a rank runs.
type Process struct {
	Host    string `json:"host,omitempty"`
	PID     int    `json:"pid,omitempty"`
	Program string `json:"program,omitempty"`
	GPU     *int   `json:"gpu,omitempty"`
}

// Report is one rank's answer.
type Report struct {
	Process
	// Absent says whom the rank waits for while it has no communicator yet.
	Absent        string   `json:"absent,omitempty"`
	Communicators []Member `json:"communicators"`
	// Dropped has the ranks of the job that this rank's Shrinks have left out.
	Dropped []int `json:"dropped,omitempty"`
}

// Member is a rank's place in one open communicator.
type Member struct {
	// Communicator is the same on all its ranks, and empty for the job's first.
	Communicator string `json:"communicator"`
	// Origin is the call that made any other: "Split" or "Shrink".
	Origin string `json:"origin,omitempty"`
	Size   int    `json:"size"`
	// Number is the rank's number in the communicator.
	Number int `json:"number"`
	// Calls counts the collectives begun, and Transfers the Sends and Recvs.
	Calls     uint64 `json:"calls"`
	Transfers uint64 `json:"transfers"`
	InCall    bool   `json:"in_call"`
	// Seconds is how long those three have been as they are.
	Seconds float64 `json:"seconds"`
	// Shrinking says that the call is Shrink.
	Shrinking bool   `json:"shrinking,omitempty"`
	Error     string `json:"error,omitempty"`
	// Last has the latest calls, oldest first.
	Last     []Run    `json:"last_calls"`
	Counters Counters `json:"counters"`
}

// Run is a series of equal calls. Sends and Recvs have no numbers.
type Run struct {
	First uint64 `json:"first,omitempty"`
	Last  uint64 `json:"last,omitempty"`
	Call  string `json:"call"`
}

// Counters mirrors comm.Counters.
type Counters struct {
	Calls []CallCounter `json:"calls"`
	Links []LinkCounter `json:"links"`
}

// CallCounter mirrors comm.CallCounter.
type CallCounter struct {
	Name   string `json:"name"`
	Device bool   `json:"device"`
	Calls  uint64 `json:"calls"`
	Bytes  uint64 `json:"bytes"`
}

// LinkCounter mirrors comm.LinkCounter.
type LinkCounter struct {
	Peer      int    `json:"peer"`
	Transport string `json:"transport"`
	Device    bool   `json:"device"`
	Read      uint64 `json:"read"`
	Written   uint64 `json:"written"`
}
