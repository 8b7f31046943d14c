# Does for an unpacked Debian system, in the folder $1, what its packages' own scripts would have done.
# Those scripts cannot run without root, nor for another architecture.
set -eu
cd "$1"

# Vulnerability scanners read this list.
for package in var/cache/apt/archives/*.deb; do
	dpkg-deb --field "$package"
	printf 'Status: install ok installed\n\n'
done >var/lib/dpkg/status

cp usr/share/base-passwd/passwd.master etc/passwd
cp usr/share/base-passwd/group.master etc/group
cp usr/share/libc-bin/nsswitch.conf etc/nsswitch.conf
ln -s mawk usr/bin/awk
ln -s which.debianutils usr/bin/which
rm -rf var/run
ln -s /run var/run

if [ -e usr/sbin/iptables-nft ]; then
	for command in iptables ip6tables; do
		for suffix in "" -save -restore; do
			ln -s "$command-nft$suffix" "usr/sbin/$command$suffix"
		done
	done
fi

if [ -d usr/share/ca-certificates ]; then
	# sed ends each file with a newline, which some lack.
	sed -s '$a\' usr/share/ca-certificates/mozilla/*.crt >etc/ssl/certs/ca-certificates.crt
fi

# mmdebstrap copies these from the machine that builds.
rm -f etc/hostname etc/resolv.conf
# As in Debian's slim images. The copyright files stay.
rm -rf usr/share/info usr/share/locale usr/share/man
find usr/share/doc -type f ! -name copyright -delete
