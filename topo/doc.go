// Package topo describes one host as a graph: NUMA nodes, the PCIe tree, GPUs,
// NVLinks, NVSwitches and network ports.
//
// [Detect] reads the running host and [Load] reads an NCCL topology file alone.
// Both give an immutable [Machine], safe for concurrent use, that answers which
// links lie between two devices and how much they carry.
//
// Every source is first turned into the element tree of NCCL's XML format.
// Merging, fusing and restricting edit that tree, and the graph is built from
// it, so whatever a Machine knows survives [Machine.XML] and [Parse].
//
// Bandwidths are in GB/s per direction. They are NCCL's estimates of what a
// link delivers, which lie below its signalling rate.
package topo
