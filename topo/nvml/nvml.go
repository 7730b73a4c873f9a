//go:build cgo && !nonvml

package nvml

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/goccl/goccl/topo"
)

// Supported says whether this build can open NVML.
const Supported = true

// GPUs is a [topo.GPUSource]. It lists every GPU that the process may open,
// whatever CUDA_VISIBLE_DEVICES says.
func GPUs() ([]topo.GPUInfo, error) { return query(nvml.New()) }

func query(lib nvml.Interface) ([]topo.GPUInfo, error) {
	switch ret := lib.Init(); ret {
	case nvml.SUCCESS:
	case nvml.ERROR_LIBRARY_NOT_FOUND, nvml.ERROR_DRIVER_NOT_LOADED:
		return nil, nil
	default:
		return nil, fmt.Errorf("start NVML: %w", ret)
	}
	defer func() { _ = lib.Shutdown() }() // the answers stand even if this fails

	count, ret := lib.DeviceGetCount()
	if ret != nvml.SUCCESS {
		return nil, fmt.Errorf("count GPUs with NVML: %w", ret)
	}
	// Calling a function that an old driver lacks would end the process.
	hasEndTypes := lib.Extensions().LookupSymbol("nvmlDeviceGetNvLinkRemoteDeviceType") == nil
	var gpus []topo.GPUInfo
	var devices []nvml.Device
	var failures []error
	for dev := range count {
		var info topo.GPUInfo
		device, ret := lib.DeviceGetHandleByIndex(dev)
		if ret == nvml.SUCCESS {
			info, ret = describe(device)
		}
		switch ret {
		case nvml.SUCCESS:
			info.Dev, info.NVLinks = dev, nvlinks(device, hasEndTypes)
			gpus, devices = append(gpus, info), append(devices, device)
		case nvml.ERROR_NO_PERMISSION: // another job's
		default:
			failures = append(failures, fmt.Errorf("query GPU %d with NVML: %w", dev, ret))
		}
	}
	for i := range gpus {
		gpus[i].NoP2P = refusesPCIePeers(i, gpus, devices)
	}
	return gpus, errors.Join(failures...)
}

func busID(pci nvml.PciInfo) string {
	var id []byte
	for _, c := range pci.BusId {
		if c == 0 {
			break
		}
		id = append(id, byte(c))
	}
	return string(id)
}

// describe needs only the UUID. A sandbox may withhold the rest, even the bus id.
func describe(device nvml.Device) (topo.GPUInfo, nvml.Return) {
	uuid, ret := device.GetUUID()
	if ret != nvml.SUCCESS {
		return topo.GPUInfo{}, ret
	}
	info := topo.GPUInfo{UUID: uuid}
	if pci, ret := device.GetPciInfo(); ret == nvml.SUCCESS {
		info.BusID = busID(pci)
	}
	if major, minor, ret := device.GetCudaComputeCapability(); ret == nvml.SUCCESS {
		info.SM = major*10 + minor
	}
	if gen, ret := device.GetMaxPcieLinkGeneration(); ret == nvml.SUCCESS {
		info.PCIeGen = gen
	}
	if width, ret := device.GetMaxPcieLinkWidth(); ret == nvml.SUCCESS {
		info.PCIeWidth = width
	}
	if brand, ret := device.GetBrand(); ret == nvml.SUCCESS {
		consumer := []nvml.BrandType{nvml.BRAND_GEFORCE, nvml.BRAND_GEFORCE_RTX, nvml.BRAND_TITAN, nvml.BRAND_TITAN_RTX}
		info.NoGDR = slices.Contains(consumer, brand)
	}
	for link := range field(device, nvml.FI_DEV_C2C_LINK_COUNT, 0) {
		if field(device, nvml.FI_DEV_C2C_LINK_GET_STATUS, link) == 1 {
			info.C2CLinks++
			info.C2CMBps = int(field(device, nvml.FI_DEV_C2C_LINK_GET_MAX_BW, link))
		}
	}
	return info, nvml.SUCCESS
}

// field reads an unsigned field, or 0 if the GPU has none such.
func field(device nvml.Device, id, scope uint32) uint32 {
	values := []nvml.FieldValue{{FieldId: id, ScopeId: scope}}
	if device.GetFieldValues(values) != nvml.SUCCESS || values[0].NvmlReturn != uint32(nvml.SUCCESS) {
		return 0
	}
	return binary.NativeEndian.Uint32(values[0].Value[:])
}

func nvlinks(device nvml.Device, hasEndTypes bool) []topo.NVLinkEnd {
	var ends []topo.NVLinkEnd
	for link := range nvml.NVLINK_MAX_LINKS {
		if state, ret := device.GetNvLinkState(link); ret != nvml.SUCCESS || state != nvml.FEATURE_ENABLED {
			continue
		}
		// A virtual machine does not see its NVSwitches: the far end has no address.
		end := topo.NVLinkEnd{Kind: topo.NVSwitchKind}
		if pci, ret := device.GetNvLinkRemotePciInfo(link); ret == nvml.SUCCESS && pci.Domain < 0xfffffff {
			end = topo.NVLinkEnd{Kind: topo.GPUKind, BusID: busID(pci)}
		}
		if hasEndTypes {
			switch kind, ret := device.GetNvLinkRemoteDeviceType(link); {
			case ret != nvml.SUCCESS:
			case kind == nvml.NVLINK_DEVICE_TYPE_SWITCH:
				end.Kind = topo.NVSwitchKind
			case kind == nvml.NVLINK_DEVICE_TYPE_IBMNPU:
				end.Kind = topo.NUMAKind
			case kind == nvml.NVLINK_DEVICE_TYPE_GPU && end.BusID == "":
				continue // to a GPU of another virtual machine
			}
		}
		ends = append(ends, end)
	}
	return ends
}

// refusesPCIePeers reports whether GPU i has peers that only PCIe reaches, and
// the driver allows P2P with none of them.
func refusesPCIePeers(i int, gpus []topo.GPUInfo, devices []nvml.Device) bool {
	refused := false
	for j, peer := range gpus {
		if j == i || slices.Contains(gpus[i].NVLinks, topo.NVLinkEnd{Kind: topo.GPUKind, BusID: peer.BusID}) {
			continue
		}
		status, ret := devices[i].GetP2PStatus(devices[j], nvml.P2P_CAPS_INDEX_READ)
		if ret != nvml.SUCCESS || status == nvml.P2P_STATUS_OK {
			return false
		}
		refused = true
	}
	return refused
}
