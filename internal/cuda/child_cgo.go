//go:build cgo

package cuda

/*
#cgo LDFLAGS: -ldl -lpthread
#define _GNU_SOURCE
#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

// child.go has the other half of these.
typedef uintptr_t word;
enum { SOCKET = 3, DESK = 4, PASSED = 5 };
typedef struct { char name[64]; word args[6]; } request;

// The driver may never return to the thread that serves.
static void *await_hangup(void *unused) {
	struct pollfd parent = {SOCKET};
	while (poll(&parent, 1, -1) < 1) continue;
	_exit(0);
}

static void reply(word value) {
	if (write(SOCKET, &value, sizeof value) != sizeof value) _exit(1);
}

static int receive(request *r) {
	union { struct cmsghdr header; char room[CMSG_SPACE(sizeof(int))]; } rights;
	struct iovec body = {r, sizeof *r};
	struct msghdr m = {.msg_iov = &body, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
	if (recvmsg(SOCKET, &m, 0) != sizeof *r) return 0;
	if (m.msg_controllen == 0) return 1;
	int fd;
	memcpy(&fd, CMSG_DATA(&rights.header), sizeof fd);
	return dup2(fd, PASSED) == PASSED && close(fd) == 0;
}

static void serve(const char *path) {
	// What is sent to the whole job is the parent's to act on.
	sigset_t all;
	sigfillset(&all);
	sigprocmask(SIG_BLOCK, &all, NULL);
	struct stat file;
	pthread_t thread;
	if (fstat(DESK, &file) || dup2(DESK, PASSED) < 0 || pthread_create(&thread, NULL, await_hangup, NULL)) return;
	void *desk = mmap(NULL, file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, DESK, 0);
	void *driver = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	if (desk == MAP_FAILED || !driver) return;
	reply((word)desk);
	for (request r; receive(&r);) {
		int (*function)(word, word, word, word, word, word) = dlsym(driver, r.name);
		reply(function ? function(r.args[0], r.args[1], r.args[2], r.args[3], r.args[4], r.args[5]) : -1);
	}
}

static int constructed;

// A child ends in here, before the Go runtime starts. 101 is the first priority.
__attribute__((constructor(101))) static void divert(void) {
	const char *path = getenv("GOCCL_CHILD_DRIVER");
	if (!path) {
		constructed = 1;
		return;
	}
	// The caller of a privileged program must not choose its libraries.
	if (!getauxval(AT_SECURE)) serve(path);
	_exit(1);
}

static int diverts(void) {
	Dl_info program, ours;
	return constructed && dladdr((void *)getauxval(AT_PHDR), &program) && dladdr((void *)divert, &ours) &&
		program.dli_fbase == ours.dli_fbase;
}
*/
import "C"

// diverts reports whether a second run of the executable is sure to become a Child.
// It is not if this package lies in a shared library.
func diverts() bool { return C.diverts() != 0 }
