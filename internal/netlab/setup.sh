# Runs on the switch, and makes the hosts from 0 to $last.
mkdir /run/lab

cat >/run/lab/on <<'END'
#!/bin/sh
exec ip netns exec "$1" unshare --uts sh -ec '
	hostname "$0"
	mount --bind "/run/lab/$0.hosts" /etc/hosts
	mount --bind "/run/lab/$0.boot" /proc/sys/kernel/random/boot_id
	exec "$@"' "$@"
END

cat >/run/lab/rsh <<'END'
#!/bin/sh
host=$1
shift
exec nsenter --target 1 --mount /run/lab/on "$host" sh -c "$*"
END
chmod +x /run/lab/on /run/lab/rsh

for i in $(seq 0 "$last"); do
	cat /proc/sys/kernel/random/uuid >"/run/lab/host$i.boot"
	{
		echo "127.0.0.1 localhost"
		echo "127.0.1.1 host$i"
		for other in $(seq 0 "$last"); do
			[ "$other" = "$i" ] || printf '10.77.0.%d host%d\nfd77::%d host%d\n' $((other + 1)) "$other" $((other + 1)) "$other"
		done
	} >"/run/lab/host$i.hosts"

	ip netns add "host$i"
	ip -n "host$i" -batch - <<END
link set lo up
link add docker0 up type bridge
address add 172.17.0.1/16 dev docker0
link add stub0 up type veth peer name stub1
link set stub1 up
address add 192.168.77.$((i + 1))/24 dev stub0
link add eth0 up type veth peer name port$i netns 1
address add 10.77.0.$((i + 1))/24 dev eth0
address add fd77::$((i + 1))/64 dev eth0 nodad
END
	ip link set "port$i" master switch up
done
