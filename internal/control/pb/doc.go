// Package pb is the control plane's wire format, generated from control.proto.
package pb

//go:generate buf generate
