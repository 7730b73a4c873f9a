<!-- 8 GPUs in a sparse NVLink mesh: two links on each hop of the cycle 0 1 2 3 7 6 5 4, and
     one on each hop of 0 2 6 4 1 3 5 7. Each socket has a 200 Gb/s NIC, beside GPU 2 and GPU 6. -->
<system version="1">
  <cpu numaid="0" affinity="0000ffff" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143">
    <pci busid="0000:10:00.0" class="0x060400" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:12:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="0" sm="80" gdr="1">
          <nvlink target="0000:13:00.0" count="2" tclass="0x030200"/>
          <nvlink target="0000:32:00.0" count="1" tclass="0x030200"/>
          <nvlink target="0000:52:00.0" count="2" tclass="0x030200"/>
          <nvlink target="0000:73:00.0" count="1" tclass="0x030200"/>
        </gpu>
      </pci>
      <pci busid="0000:13:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="1" sm="80" gdr="1">
          <nvlink target="0000:12:00.0" count="2" tclass="0x030200"/>
          <nvlink target="0000:32:00.0" count="2" tclass="0x030200"/>
          <nvlink target="0000:33:00.0" count="1" tclass="0x030200"/>
          <nvlink target="0000:52:00.0" count="1" tclass="0x030200"/>
        </gpu>
      </pci>
    </pci>
    <pci busid="0000:30:00.0" class="0x060400" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:32:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="2" sm="80" gdr="1">
          <nvlink target="0000:12:00.0" count="1" tclass="0x030200"/>
          <nvlink target="0000:13:00.0" count="2" tclass="0x030200"/>
          <nvlink target="0000:33:00.0" count="2" tclass="0x030200"/>
          <nvlink target="0000:72:00.0" count="1" tclass="0x030200"/>
        </gpu>
      </pci>
      <pci busid="0000:33:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="3" sm="80" gdr="1">
          <nvlink target="0000:13:00.0" count="1" tclass="0x030200"/>
          <nvlink target="0000:32:00.0" count="2" tclass="0x030200"/>
          <nvlink target="0000:53:00.0" count="1" tclass="0x030200"/>
          <nvlink target="0000:73:00.0" count="2" tclass="0x030200"/>
        </gpu>
      </pci>
      <pci busid="0000:34:00.0" class="0x020700" link_speed="16.0 GT/s PCIe" link_width="16">
        <nic>
          <net name="mlx5_0" dev="0" speed="200000" port="1" gdr="1"/>
        </nic>
      </pci>
    </pci>
  </cpu>
  <cpu numaid="1" affinity="ffff0000" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143">
    <pci busid="0000:50:00.0" class="0x060400" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:52:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="4" sm="80" gdr="1">
          <nvlink target="0000:12:00.0" count="2" tclass="0x030200"/>
          <nvlink target="0000:13:00.0" count="1" tclass="0x030200"/>
          <nvlink target="0000:53:00.0" count="2" tclass="0x030200"/>
          <nvlink target="0000:72:00.0" count="1" tclass="0x030200"/>
        </gpu>
      </pci>
      <pci busid="0000:53:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="5" sm="80" gdr="1">
          <nvlink target="0000:33:00.0" count="1" tclass="0x030200"/>
          <nvlink target="0000:52:00.0" count="2" tclass="0x030200"/>
          <nvlink target="0000:72:00.0" count="2" tclass="0x030200"/>
          <nvlink target="0000:73:00.0" count="1" tclass="0x030200"/>
        </gpu>
      </pci>
    </pci>
    <pci busid="0000:70:00.0" class="0x060400" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:72:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="6" sm="80" gdr="1">
          <nvlink target="0000:32:00.0" count="1" tclass="0x030200"/>
          <nvlink target="0000:52:00.0" count="1" tclass="0x030200"/>
          <nvlink target="0000:53:00.0" count="2" tclass="0x030200"/>
          <nvlink target="0000:73:00.0" count="2" tclass="0x030200"/>
        </gpu>
      </pci>
      <pci busid="0000:73:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="7" sm="80" gdr="1">
          <nvlink target="0000:12:00.0" count="1" tclass="0x030200"/>
          <nvlink target="0000:33:00.0" count="2" tclass="0x030200"/>
          <nvlink target="0000:53:00.0" count="1" tclass="0x030200"/>
          <nvlink target="0000:72:00.0" count="2" tclass="0x030200"/>
        </gpu>
      </pci>
      <pci busid="0000:74:00.0" class="0x020700" link_speed="16.0 GT/s PCIe" link_width="16">
        <nic>
          <net name="mlx5_1" dev="1" speed="200000" port="1" gdr="1"/>
        </nic>
      </pci>
    </pci>
  </cpu>
</system>
