// Package pb is the control plane's wire format, generated from the .proto files.
package pb

//go:generate buf generate
