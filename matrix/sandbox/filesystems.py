"""What kind of filesystem a path is on, where that changes what can be relied on."""

from pathlib import Path

import psutil

NETWORK_TYPES = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "ceph", "lustre", "gpfs", "beegfs", "wekafs"),
    *("9p", "drvfs", "virtiofs", "vboxsf", "fakeowner", "fuse.grpcfuse"),
    *("fuse.sshfs", "fuse.glusterfs", "fuse.ceph-fuse", "fuse.juicefs", "fuse.gcsfuse"),
}
"""These include the folders that a virtual machine shares with its host, which behave alike."""


def network_type(path: Path) -> str | None:
    """The type of the path's filesystem, such as `nfs4`, if other kernels may share it."""
    kind, _ = _mount_of(path)
    return kind if kind in NETWORK_TYPES else None


def may_have_quota(path: Path) -> bool:
    """Whether a write there may be refused though the filesystem reports free space."""
    kind, options = _mount_of(path)
    is_on = any("quota" in option and option != "noquota" for option in options.split(","))
    return is_on or kind in {*NETWORK_TYPES, "zfs", "btrfs"}


def _mount_of(path: Path) -> tuple[str, str]:
    """The type and options of the innermost mount. Of two on one folder, the later counts."""
    mounts = {Path(m.mountpoint): (m.fstype, m.opts) for m in psutil.disk_partitions(all=True)}
    real = path.resolve()
    return next((mounts[folder] for folder in (real, *real.parents) if folder in mounts), ("", ""))
