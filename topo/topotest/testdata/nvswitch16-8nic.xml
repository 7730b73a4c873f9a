<!-- 16 V100s on NVSwitch. Each pair shares a PCIe switch with one 100 Gb/s NIC. -->
<system version="1">
  <cpu numaid="0" affinity="00000000,00ffffff" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="85">
    <pci busid="0000:10:00.0" class="0x060400" link_speed="8.0 GT/s PCIe" link_width="16">
      <pci busid="0000:12:00.0" class="0x060400" link_speed="8.0 GT/s PCIe" link_width="16">
        <pci busid="0000:14:00.0" class="0x030200" vendor="0x10de" device="0x1db8" link_speed="8.0 GT/s PCIe" link_width="16">
          <gpu dev="0" sm="70" gdr="1">
            <nvlink target="0000:60:00.0" count="6" tclass="0x068000"/>
          </gpu>
        </pci>
        <pci busid="0000:15:00.0" class="0x030200" vendor="0x10de" device="0x1db8" link_speed="8.0 GT/s PCIe" link_width="16">
          <gpu dev="1" sm="70" gdr="1">
            <nvlink target="0000:60:00.0" count="6" tclass="0x068000"/>
          </gpu>
        </pci>
        <pci busid="0000:16:00.0" class="0x020700" vendor="0x15b3" link_speed="8.0 GT/s PCIe" link_width="16">
          <nic>
            <net name="mlx5_0" dev="0" speed="100000" port="1" gdr="1"/>
          </nic>
        </pci>
      </pci>
      <pci busid="0000:1a:00.0" class="0x060400" link_speed="8.0 GT/s PCIe" link_width="16">
        <pci busid="0000:1c:00.0" class="0x030200" vendor="0x10de" device="0x1db8" link_speed="8.0 GT/s PCIe" link_width="16">
          <gpu dev="2" sm="70" gdr="1">
            <nvlink target="0000:60:00.0" count="6" tclass="0x068000"/>
          </gpu>
        </pci>
        <pci busid="0000:1d:00.0" class="0x030200" vendor="0x10de" device="0x1db8" link_speed="8.0 GT/s PCIe" link_width="16">
          <gpu dev="3" sm="70" gdr="1">
            <nvlink target="0000:60:00.0" count="6" tclass="0x068000"/>
          </gpu>
        </pci>
        <pci busid="0000:1e:00.0" class="0x020700" vendor="0x15b3" link_speed="8.0 GT/s PCIe" link_width="16">
          <nic>
            <net name="mlx5_1" dev="1" speed="100000" port="1" gdr="1"/>
          </nic>
        </pci>
      </pci>
    </pci>
    <pci busid="0000:30:00.0" class="0x060400" link_speed="8.0 GT/s PCIe" link_width="16">
      <pci busid="0000:32:00.0" class="0x060400" link_speed="8.0 GT/s PCIe" link_width="16">
        <pci busid="0000:34:00.0" class="0x030200" vendor="0x10de" device="0x1db8" link_speed="8.0 GT/s PCIe" link_width="16">
          <gpu dev="4" sm="70" gdr="1">
            <nvlink target="0000:60:00.0" count="6" tclass="0x068000"/>
          </gpu>
        </pci>
        <pci busid="0000:35:00.0" class="0x030200" vendor="0x10de" device="0x1db8" link_speed="8.0 GT/s PCIe" link_width="16">
          <gpu dev="5" sm="70" gdr="1">
            <nvlink target="0000:60:00.0" count="6" tclass="0x068000"/>
          </gpu>
        </pci>
        <pci busid="0000:36:00.0" class="0x020700" vendor="0x15b3" link_speed="8.0 GT/s PCIe" link_width="16">
          <nic>
            <net name="mlx5_2" dev="2" speed="100000" port="1" gdr="1"/>
          </nic>
        </pci>
      </pci>
      <pci busid="0000:3a:00.0" class="0x060400" link_speed="8.0 GT/s PCIe" link_width="16">
        <pci busid="0000:3c:00.0" class="0x030200" vendor="0x10de" device="0x1db8" link_speed="8.0 GT/s PCIe" link_width="16">
          <gpu dev="6" sm="70" gdr="1">
            <nvlink target="0000:60:00.0" count="6" tclass="0x068000"/>
          </gpu>
        </pci>
        <pci busid="0000:3d:00.0" class="0x030200" vendor="0x10de" device="0x1db8" link_speed="8.0 GT/s PCIe" link_width="16">
          <gpu dev="7" sm="70" gdr="1">
            <nvlink target="0000:60:00.0" count="6" tclass="0x068000"/>
          </gpu>
        </pci>
        <pci busid="0000:3e:00.0" class="0x020700" vendor="0x15b3" link_speed="8.0 GT/s PCIe" link_width="16">
          <nic>
            <net name="mlx5_3" dev="3" speed="100000" port="1" gdr="1"/>
          </nic>
        </pci>
      </pci>
    </pci>
  </cpu>
  <cpu numaid="1" affinity="0000ffff,ff000000" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="85">
    <pci busid="0000:90:00.0" class="0x060400" link_speed="8.0 GT/s PCIe" link_width="16">
      <pci busid="0000:92:00.0" class="0x060400" link_speed="8.0 GT/s PCIe" link_width="16">
        <pci busid="0000:94:00.0" class="0x030200" vendor="0x10de" device="0x1db8" link_speed="8.0 GT/s PCIe" link_width="16">
          <gpu dev="8" sm="70" gdr="1">
            <nvlink target="0000:e0:00.0" count="6" tclass="0x068000"/>
          </gpu>
        </pci>
        <pci busid="0000:95:00.0" class="0x030200" vendor="0x10de" device="0x1db8" link_speed="8.0 GT/s PCIe" link_width="16">
          <gpu dev="9" sm="70" gdr="1">
            <nvlink target="0000:e0:00.0" count="6" tclass="0x068000"/>
          </gpu>
        </pci>
        <pci busid="0000:96:00.0" class="0x020700" vendor="0x15b3" link_speed="8.0 GT/s PCIe" link_width="16">
          <nic>
            <net name="mlx5_4" dev="4" speed="100000" port="1" gdr="1"/>
          </nic>
        </pci>
      </pci>
      <pci busid="0000:9a:00.0" class="0x060400" link_speed="8.0 GT/s PCIe" link_width="16">
        <pci busid="0000:9c:00.0" class="0x030200" vendor="0x10de" device="0x1db8" link_speed="8.0 GT/s PCIe" link_width="16">
          <gpu dev="10" sm="70" gdr="1">
            <nvlink target="0000:e0:00.0" count="6" tclass="0x068000"/>
          </gpu>
        </pci>
        <pci busid="0000:9d:00.0" class="0x030200" vendor="0x10de" device="0x1db8" link_speed="8.0 GT/s PCIe" link_width="16">
          <gpu dev="11" sm="70" gdr="1">
            <nvlink target="0000:e0:00.0" count="6" tclass="0x068000"/>
          </gpu>
        </pci>
        <pci busid="0000:9e:00.0" class="0x020700" vendor="0x15b3" link_speed="8.0 GT/s PCIe" link_width="16">
          <nic>
            <net name="mlx5_5" dev="5" speed="100000" port="1" gdr="1"/>
          </nic>
        </pci>
      </pci>
    </pci>
    <pci busid="0000:b0:00.0" class="0x060400" link_speed="8.0 GT/s PCIe" link_width="16">
      <pci busid="0000:b2:00.0" class="0x060400" link_speed="8.0 GT/s PCIe" link_width="16">
        <pci busid="0000:b4:00.0" class="0x030200" vendor="0x10de" device="0x1db8" link_speed="8.0 GT/s PCIe" link_width="16">
          <gpu dev="12" sm="70" gdr="1">
            <nvlink target="0000:e0:00.0" count="6" tclass="0x068000"/>
          </gpu>
        </pci>
        <pci busid="0000:b5:00.0" class="0x030200" vendor="0x10de" device="0x1db8" link_speed="8.0 GT/s PCIe" link_width="16">
          <gpu dev="13" sm="70" gdr="1">
            <nvlink target="0000:e0:00.0" count="6" tclass="0x068000"/>
          </gpu>
        </pci>
        <pci busid="0000:b6:00.0" class="0x020700" vendor="0x15b3" link_speed="8.0 GT/s PCIe" link_width="16">
          <nic>
            <net name="mlx5_6" dev="6" speed="100000" port="1" gdr="1"/>
          </nic>
        </pci>
      </pci>
      <pci busid="0000:ba:00.0" class="0x060400" link_speed="8.0 GT/s PCIe" link_width="16">
        <pci busid="0000:bc:00.0" class="0x030200" vendor="0x10de" device="0x1db8" link_speed="8.0 GT/s PCIe" link_width="16">
          <gpu dev="14" sm="70" gdr="1">
            <nvlink target="0000:e0:00.0" count="6" tclass="0x068000"/>
          </gpu>
        </pci>
        <pci busid="0000:bd:00.0" class="0x030200" vendor="0x10de" device="0x1db8" link_speed="8.0 GT/s PCIe" link_width="16">
          <gpu dev="15" sm="70" gdr="1">
            <nvlink target="0000:e0:00.0" count="6" tclass="0x068000"/>
          </gpu>
        </pci>
        <pci busid="0000:be:00.0" class="0x020700" vendor="0x15b3" link_speed="8.0 GT/s PCIe" link_width="16">
          <nic>
            <net name="mlx5_7" dev="7" speed="100000" port="1" gdr="1"/>
          </nic>
        </pci>
      </pci>
    </pci>
  </cpu>
</system>
