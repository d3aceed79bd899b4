#include "support/network.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <unistd.h>

#include "support/cmocka_all.h"

enum { TIMEOUT_MS = 20000 };

static int switch_fd, host_fds[NETWORK_HOSTS];
static command ip;

static bool write_text(const char *path, const char *text)
{
    const int fd = open(path, O_WRONLY | O_CLOEXEC);
    const bool written = fd >= 0 && write(fd, text, strlen(text)) > 0;
    if (fd >= 0)
        close(fd);
    return written;
}

static bool become_root_of_a_user_namespace(void)
{
    char user[32], group[32];
    snprintf(user, sizeof user, "0 %u 1", geteuid());
    snprintf(group, sizeof group, "0 %u 1", getegid());
    return unshare(CLONE_NEWUSER) == 0 && write_text("/proc/self/setgroups", "deny") &&
           write_text("/proc/self/uid_map", user) && write_text("/proc/self/gid_map", group);
}

static void enter_new_namespace(int *fd)
{
    if (unshare(CLONE_NEWNET) != 0 &&
        !(errno == EPERM && become_root_of_a_user_namespace() && unshare(CLONE_NEWNET) == 0)) {
        print_message("This test needs network namespaces: %s.\n", strerror(errno));
        skip();
    }
    if (*fd)
        close(*fd);
    *fd = open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC);
    assert_true(*fd > 0);
}

/* ip is often outside a user's PATH. */
__attribute__((format(printf, 1, 2))) static bool configure(const char *format, ...)
{
    char script[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(script, sizeof script, format, args);
    va_end(args);
    return command_run(&ip, STRINGS("/bin/sh", "-ec", script),
                       STRINGS("PATH=/usr/sbin:/usr/bin:/sbin:/bin"), TIMEOUT_MS) == 0;
}

static void skip_unless_configured(bool configured)
{
    if (configured)
        return;
    print_message("This test needs iproute2, and a kernel with bridges and veth: %s", ip.err);
    skip();
}

void network_configure(int host, const char *script)
{
    assert_int_equal(setns(host_fds[host], CLONE_NEWNET), 0);
    const bool configured = configure("at=/proc/%d/fd; HOST0=$at/%d HOST1=$at/%d HOST2=$at/%d; %s",
                                      getpid(), host_fds[0], host_fds[1], host_fds[2], script);
    assert_int_equal(setns(switch_fd, CLONE_NEWNET), 0);
    if (!configured)
        fail_msg("%s", ip.err);
}

void network_create(void)
{
    for (int host = 0; host < NETWORK_HOSTS; host++)
        enter_new_namespace(&host_fds[host]);
    enter_new_namespace(&switch_fd);
    skip_unless_configured(configure("ip link add switch up type bridge"));
    for (int host = 0; host < NETWORK_HOSTS; host++) {
        skip_unless_configured(configure(
            "ip link add port%d up master switch type veth peer name eth0 netns /proc/%d/fd/%d",
            host, getpid(), host_fds[host]));
        char script[256];
        snprintf(script, sizeof script,
                 "ip link set lo up; ip address add 10.0.0.%d/24 dev eth0; ip link set eth0 up; "
                 "until ip link show eth0 | grep -q 'state UP'; do sleep 0.01; done",
                 host + 1);
        network_configure(host, script);
    }
}

void network_start(int host, command *c, const char *const *argv, const char *const *env)
{
    assert_int_equal(setns(host_fds[host], CLONE_NEWNET), 0);
    command_start(c, argv, env, NULL);
    assert_int_equal(setns(switch_fd, CLONE_NEWNET), 0);
}

void network_cut(int host)
{
    if (!configure("ip link set port%d down", host))
        fail_msg("%s", ip.err);
}
