//go:build cgo && !nonvml

package nvml

import (
	"errors"
	"fmt"
	"reflect"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/goccl/goccl/topo"
)

// A fakeLibrary stands in for a driver. A call that it does not expect panics.
type fakeLibrary struct {
	nvml.Interface
	start   nvml.Return
	old     bool // it lacks nvmlDeviceGetNvLinkRemoteDeviceType
	devices []fakeDevice
	open    bool
}

func (l *fakeLibrary) Init() nvml.Return                  { l.open = l.start == nvml.SUCCESS; return l.start }
func (l *fakeLibrary) Shutdown() nvml.Return              { l.open = false; return nvml.SUCCESS }
func (l *fakeLibrary) DeviceGetCount() (int, nvml.Return) { return len(l.devices), nvml.SUCCESS }
func (l *fakeLibrary) Extensions() nvml.ExtendedInterface { return l }

func (l *fakeLibrary) LookupSymbol(string) error {
	if l.old {
		return errors.New("undefined symbol")
	}
	return nil
}

func (l *fakeLibrary) DeviceGetHandleByIndex(i int) (nvml.Device, nvml.Return) {
	return l.devices[i], l.devices[i].handle
}

type fakeLink struct {
	bus  int // 0: hidden
	kind nvml.IntNvLinkDeviceType
	down bool
}

type fakeDevice struct {
	nvml.Device
	handle nvml.Return
	bus    int
	brand  nvml.BrandType
	p2p    nvml.GpuP2PStatus
	links  []fakeLink
	c2c    byte
}

func address(bus int) string { return fmt.Sprintf("00000000:%02X:00.0", bus) }

func pciInfo(bus int) (pci nvml.PciInfo, ret nvml.Return) {
	if bus == 0 {
		return pci, nvml.ERROR_NOT_SUPPORTED
	}
	for i, c := range address(bus) {
		pci.BusId[i] = int8(c)
	}
	return pci, nvml.SUCCESS
}

func (d fakeDevice) GetPciInfo() (nvml.PciInfo, nvml.Return)           { return pciInfo(d.bus) }
func (d fakeDevice) GetUUID() (string, nvml.Return)                    { return fmt.Sprint("GPU-", d.bus), nvml.SUCCESS }
func (d fakeDevice) GetCudaComputeCapability() (int, int, nvml.Return) { return 8, 6, nvml.SUCCESS }
func (d fakeDevice) GetMaxPcieLinkGeneration() (int, nvml.Return)      { return 4, nvml.SUCCESS }
func (d fakeDevice) GetMaxPcieLinkWidth() (int, nvml.Return)           { return 7, nvml.ERROR_NOT_SUPPORTED }
func (d fakeDevice) GetBrand() (nvml.BrandType, nvml.Return)           { return d.brand, nvml.SUCCESS }

func (d fakeDevice) GetFieldValues(values []nvml.FieldValue) nvml.Return {
	values[0].Value[0] = map[uint32]byte{
		nvml.FI_DEV_C2C_LINK_COUNT: d.c2c, nvml.FI_DEV_C2C_LINK_GET_STATUS: 1, nvml.FI_DEV_C2C_LINK_GET_MAX_BW: 200,
	}[values[0].FieldId]
	return nvml.SUCCESS
}

func (d fakeDevice) GetP2PStatus(nvml.Device, nvml.GpuP2PCapsIndex) (nvml.GpuP2PStatus, nvml.Return) {
	return d.p2p, nvml.SUCCESS
}

func (d fakeDevice) GetNvLinkState(link int) (nvml.EnableState, nvml.Return) {
	if link >= len(d.links) {
		return 0, nvml.ERROR_INVALID_ARGUMENT
	}
	if d.links[link].down {
		return nvml.FEATURE_DISABLED, nvml.SUCCESS
	}
	return nvml.FEATURE_ENABLED, nvml.SUCCESS
}

func (d fakeDevice) GetNvLinkRemotePciInfo(link int) (nvml.PciInfo, nvml.Return) {
	return pciInfo(d.links[link].bus)
}

func (d fakeDevice) GetNvLinkRemoteDeviceType(link int) (nvml.IntNvLinkDeviceType, nvml.Return) {
	return d.links[link].kind, nvml.SUCCESS
}

func TestQuery(t *testing.T) {
	const toSwitch = nvml.NVLINK_DEVICE_TYPE_SWITCH
	lib := &fakeLibrary{devices: []fakeDevice{
		{handle: nvml.ERROR_NO_PERMISSION},
		{bus: 0x1b, c2c: 2, links: []fakeLink{{bus: 0x3c, down: true}, {bus: 0xc0, kind: toSwitch}, {kind: toSwitch}, {}, {bus: 0x55}}},
		{handle: nvml.ERROR_GPU_IS_LOST},
		{bus: 0x3c, brand: nvml.BRAND_GEFORCE, p2p: nvml.P2P_STATUS_GPU_NOT_SUPPORTED},
	}}
	want := []topo.GPUInfo{
		{Dev: 1, BusID: address(0x1b), UUID: "GPU-27", SM: 86, PCIeGen: 4, C2CLinks: 2, C2CMBps: 200, NVLinks: []topo.NVLinkEnd{
			{Kind: topo.NVSwitchKind, BusID: address(0xc0)}, {Kind: topo.NVSwitchKind}, {Kind: topo.GPUKind, BusID: address(0x55)},
		}},
		{Dev: 3, BusID: address(0x3c), UUID: "GPU-60", SM: 86, PCIeGen: 4, NoGDR: true, NoP2P: true},
	}
	got, err := query(lib)
	if !reflect.DeepEqual(got, want) || !errors.Is(err, nvml.ERROR_GPU_IS_LOST) || errors.Is(err, nvml.ERROR_NO_PERMISSION) || lib.open {
		t.Errorf("got %+v, %v\nwant %+v", got, err, want)
	}
}

func TestOldDriverIsNotAskedForLinkTypes(t *testing.T) {
	got, err := query(&fakeLibrary{old: true, devices: []fakeDevice{{bus: 1, links: []fakeLink{{bus: 2, kind: nvml.NVLINK_DEVICE_TYPE_IBMNPU}}}}})
	if err != nil || got[0].NVLinks[0].Kind != topo.GPUKind {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestAbsentDriverDiffersFromBrokenOne(t *testing.T) {
	if gpus, err := query(nvml.New(nvml.WithLibraryPath("libabsent.so.1"))); gpus != nil || err != nil {
		t.Errorf("without the library: %v, %v", gpus, err)
	}
	if _, err := query(&fakeLibrary{start: nvml.ERROR_LIB_RM_VERSION_MISMATCH}); !errors.Is(err, nvml.ERROR_LIB_RM_VERSION_MISMATCH) {
		t.Errorf("with a mismatched driver: %v", err)
	}
}
