//! The system calls that the standard library lacks. The numbers are Linux's on x86, Arm and RISC-V.
#![allow(
    unsafe_code,
    reason = "the guest is compiled without crates, so it calls the C library itself"
)]

use std::{
    ffi::{CString, c_char, c_int, c_long, c_ulong, c_void},
    fs::File,
    io,
    os::{
        fd::{AsRawFd, RawFd},
        unix::{ffi::OsStrExt, process::CommandExt},
    },
    path::Path,
    process::Command,
    ptr::null_mut,
};

pub const SIGINT: c_int = 2;
pub const SIGKILL: c_int = 9;
pub const SIGTERM: c_int = 15;
pub const SIGCONT: c_int = 18;
pub const SIGSTOP: c_int = 19;

pub const O_NOCTTY: c_int = 0o400;
pub const O_NONBLOCK: c_int = 0o4000;
pub const O_PATH: c_int = 0o10000000;
const IS_ARM: bool = cfg!(any(target_arch = "aarch64", target_arch = "arm"));
pub const O_DIRECTORY: c_int = if IS_ARM { 0o40000 } else { 0o200000 };
pub const O_NOFOLLOW: c_int = if IS_ARM { 0o100000 } else { 0o400000 };

pub const READABLE: i16 = 1;
pub const WRITABLE: i16 = 4;

#[repr(C)]
pub struct Watch {
    fd: RawFd,
    events: i16,
    pub happened: i16,
}

#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Credentials {
    pub pid: i32,
    pub uid: u32,
    pub gid: u32,
}

#[repr(C)]
struct Slice(*mut u8, usize);

#[repr(C)]
struct Header {
    name: *mut c_void,
    name_length: u32,
    slices: *mut Slice,
    slice_count: usize,
    control: *mut Control,
    control_length: usize,
    flags: c_int,
}

#[repr(C)]
#[derive(Default)]
struct Control {
    length: usize,
    level: c_int,
    kind: c_int,
    credentials: Credentials,
}

type SignalSet = [u64; 16];

// SAFETY: these are the C library's declarations, and those marked safe take no pointer.
unsafe extern "C" {
    safe fn setsid() -> c_int;
    safe fn _exit(code: c_int) -> !;
    pub safe fn kill(pid: c_int, signal: c_int) -> c_int;
    pub safe fn umask(mask: u32) -> u32;
    pub safe fn getuid() -> u32;
    pub safe fn getgid() -> u32;
    fn fork() -> c_int;
    fn dup2(from: c_int, to: c_int) -> c_int;
    fn close(fd: c_int) -> c_int;
    fn write(fd: c_int, bytes: *const u8, count: usize) -> isize;
    fn syscall(number: c_long, ...) -> c_long;
    fn prctl(option: c_int, ...) -> c_int;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    fn ioctl(fd: c_int, request: c_ulong, ...) -> c_int;
    fn poll(watches: *mut Watch, count: c_ulong, timeout_ms: c_int) -> c_int;
    fn waitpid(pid: c_int, status: *mut c_int, options: c_int) -> c_int;
    fn sigprocmask(how: c_int, set: *const SignalSet, old: *mut SignalSet) -> c_int;
    fn sigwaitinfo(set: *const SignalSet, info: *mut [c_int; 32]) -> c_int;
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_int, length: u32) -> c_int;
    fn recvmsg(fd: c_int, header: *mut Header, flags: c_int) -> isize;
    fn llistxattr(path: *const c_char, names: *mut u8, size: usize) -> isize;
    fn lgetxattr(path: *const c_char, name: *const c_char, value: *mut u8, size: usize) -> isize;
    fn utimensat(fd: c_int, path: *const c_char, times: *const [c_long; 4], flags: c_int) -> c_int;
}

fn checked(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

impl Watch {
    /// With no events, it is not watched.
    pub fn of(file: &impl AsRawFd, events: i16) -> Self {
        Self { fd: if events == 0 { -1 } else { file.as_raw_fd() }, events, happened: 0 }
    }
}

pub fn wait_for_any(watches: &mut [Watch], timeout_ms: u64) {
    // SAFETY: the pointer and the count are those of one slice.
    unsafe { poll(watches.as_mut_ptr(), watches.len() as _, timeout_ms.try_into().unwrap_or(-1)) };
}

pub fn set_nonblocking(file: &impl AsRawFd) {
    const F_SETFL: c_int = 4;
    // SAFETY: this command takes a number.
    unsafe { fcntl(file.as_raw_fd(), F_SETFL, O_NONBLOCK) };
}

/// With them blocked, only SIGKILL ends this process.
pub fn block_signals(all: bool) {
    const SIG_SETMASK: c_int = 2;
    // SAFETY: the set is valid, and the old one is not asked for.
    unsafe { sigprocmask(SIG_SETMASK, &[if all { u64::MAX } else { 0 }; 16], null_mut()) };
}

/// Also says whether it comes from outside the container, where senders have no number.
pub fn next_signal() -> (c_int, bool) {
    let mut info = [0; 32];
    // SAFETY: `info` has the 128 bytes of a `siginfo_t`.
    let signal = unsafe { sigwaitinfo(&[u64::MAX; 16], &mut info) };
    (signal, info[if cfg!(target_pointer_width = "64") { 4 } else { 3 }] == 0)
}

/// Gives a child that has ended, and its exit code as a shell would.
pub fn reap(waits: bool) -> Option<(c_int, u8)> {
    let mut status = 0;
    // SAFETY: `status` is valid. The option 1 is WNOHANG.
    let pid = unsafe { waitpid(-1, &mut status, (!waits).into()) };
    let signal = (status & 0x7f) as u8;
    (pid > 0).then_some((pid, if signal == 0 { (status >> 8) as u8 } else { 128 + signal }))
}

pub fn leave_session() {
    setsid();
}

/// Puts a keeper between this process and the command. The keeper inherits the command's orphans, so
/// all that the command starts stays below it. It writes the exit code to `report`, and ends.
///
/// The caller must have one thread.
pub fn add_keeper(command: &mut Command, report: RawFd, has_terminal: bool) {
    const PR_SET_CHILD_SUBREAPER: c_int = 36;
    const TIOCSCTTY: c_ulong = 0x540E;
    const CLOSE_RANGE: c_long = 436;
    // SAFETY: this runs in a forked child, allocates nothing, and closes descriptors only on the way
    // to `_exit`.
    let split = move || unsafe {
        prctl(PR_SET_CHILD_SUBREAPER, 1 as c_ulong, 0 as c_ulong, 0 as c_ulong, 0 as c_ulong);
        let main = checked(fork())?;
        if main == 0 {
            setsid();
            block_signals(false);
            return if has_terminal {
                checked(ioctl(0, TIOCSCTTY, 0 as c_ulong)).map(drop)
            } else {
                Ok(())
            };
        }
        dup2(report, 0);
        if syscall(CLOSE_RANGE, 1, u32::MAX, 0) < 0 {
            (1..report + 1024).for_each(|fd| _ = close(fd));
        }
        if let Some((_, code)) = std::iter::from_fn(|| reap(true)).find(|(pid, _)| *pid == main) {
            write(0, &code, 1);
        }
        _exit(0)
    };
    // SAFETY: see above.
    unsafe { command.pre_exec(split) };
}

/// Whether a keeper inherits the orphans below it. In older versions of gVisor it does not.
pub fn has_subreapers() -> bool {
    const PR_GET_CHILD_SUBREAPER: c_int = 37;
    let mut is_one: c_int = 0;
    // SAFETY: the request takes a pointer to an int.
    unsafe {
        prctl(PR_GET_CHILD_SUBREAPER, &raw mut is_one, 0 as c_ulong, 0 as c_ulong, 0 as c_ulong)
            == 0
    }
}

/// Unlocks a new terminal, and gives its number.
pub fn unlock_terminal(master: &File) -> io::Result<c_int> {
    const TIOCSPTLCK: c_ulong = 0x4004_5431;
    const TIOCGPTN: c_ulong = 0x8004_5430;
    let mut number: c_int = 0;
    // SAFETY: both requests take a pointer to an int.
    unsafe {
        checked(ioctl(master.as_raw_fd(), TIOCSPTLCK, &raw mut number))?;
        checked(ioctl(master.as_raw_fd(), TIOCGPTN, &raw mut number))?;
    }
    Ok(number)
}

pub fn resize_terminal(master: &File, rows: u16, columns: u16) {
    const TIOCSWINSZ: c_ulong = 0x5414;
    // SAFETY: a `winsize` is four shorts.
    unsafe { ioctl(master.as_raw_fd(), TIOCSWINSZ, [rows, columns, 0, 0].as_ptr()) };
}

const SOL_SOCKET: c_int = 1;

pub fn ask_for_credentials(socket: &impl AsRawFd) -> io::Result<()> {
    const SO_PASSCRED: c_int = 16;
    // SAFETY: the value is an int, and the length is its size.
    checked(unsafe { setsockopt(socket.as_raw_fd(), SOL_SOCKET, SO_PASSCRED, &1, 4) }).map(drop)
}

/// Reads one byte, and says who sent it. gVisor answers `SO_PEERCRED` with the asker's own ids.
pub fn sender_of_next_byte(socket: &impl AsRawFd) -> Option<Credentials> {
    const SCM_CREDENTIALS: c_int = 2;
    let (mut byte, mut control) = (0, Control::default());
    let mut slice = Slice(&mut byte, 1);
    let mut header = Header {
        name: null_mut(),
        name_length: 0,
        slices: &mut slice,
        slice_count: 1,
        control: &mut control,
        control_length: size_of::<Control>(),
        flags: 0,
    };
    // SAFETY: `header` is a `msghdr`, and each of its pointers is valid for its length.
    let read = unsafe { recvmsg(socket.as_raw_fd(), &mut header, 0) };
    (read == 1 && (control.level, control.kind) == (SOL_SOCKET, SCM_CREDENTIALS))
        .then_some(control.credentials)
}

pub fn set_symlink_mtime(path: &Path, seconds: u64) -> io::Result<()> {
    const AT_FDCWD: c_int = -100;
    const AT_SYMLINK_NOFOLLOW: c_int = 0x100;
    let (path, seconds) = (CString::new(path.as_os_str().as_bytes())?, seconds as c_long);
    // SAFETY: the path ends in NUL, and the array is two `timespec`s.
    checked(unsafe {
        utimensat(AT_FDCWD, path.as_ptr(), &[seconds, 0, seconds, 0], AT_SYMLINK_NOFOLLOW)
    })
    .map(drop)
}

/// The names and values of those extended attributes of an entry that `is_wanted`.
pub fn attributes(path: &Path, is_wanted: fn(&[u8]) -> bool) -> io::Result<Vec<[Vec<u8>; 2]>> {
    const EOPNOTSUPP: i32 = 95;
    // With no room, either call gives the size that it needs.
    let read = |call: &dyn Fn(&mut [u8]) -> isize| {
        let mut bytes = vec![0; checked(call(&mut []) as c_int)? as usize];
        let length = if bytes.is_empty() { 0 } else { checked(call(&mut bytes) as c_int)? };
        bytes.truncate(length as usize);
        io::Result::Ok(bytes)
    };
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path ends in NUL, and the pointer and the length are those of one slice.
    let names = match read(&|to| unsafe { llistxattr(path.as_ptr(), to.as_mut_ptr(), to.len()) }) {
        Err(error) if error.raw_os_error() == Some(EOPNOTSUPP) => return Ok(Vec::new()),
        names => names?,
    };
    let value_of = |name: &[u8]| {
        let name = CString::new(name)?;
        // SAFETY: the same holds here, also for the name.
        read(&|to| unsafe { lgetxattr(path.as_ptr(), name.as_ptr(), to.as_mut_ptr(), to.len()) })
    };
    let wanted = names.split(|byte| *byte == 0).filter(|name| is_wanted(name));
    wanted.map(|name| Ok([name.to_vec(), value_of(name)?])).collect()
}
