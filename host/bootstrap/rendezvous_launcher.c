/* Derives the rendezvous and the secret from the name that a launcher gives its job. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os.h"
#include "bootstrap/net.h"

/* Below torch's usual 29400 and 29500, Kubernetes' node ports and the kernel's ephemeral ports. */
enum { FIRST_PORT = 20000, PORTS = 9000, PORT_STRIDE = 1009 };

/* An abstract Unix socket needs no spare names: it vanishes with its process, and each job has its
 * own. */
static void meet_on_this_host(uint64_t job, wb_rendezvous *rendezvous)
{
    const uid_t user = geteuid();
    *rendezvous =
        (wb_rendezvous){.addresses.count = 1, .unix_name = wb_hash(job, &user, sizeof user) | 1};
    rendezvous->addresses.each->v4 =
        (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_un address;
    wb_unix_address(rendezvous->unix_name, &address);
    snprintf(rendezvous->name, sizeof rendezvous->name, "@%s", address.sun_path + 1);
}

static in_port_t next_port(const wb_launch_root *root, uint64_t *offset)
{
    do
        *offset = (*offset + PORT_STRIDE) % PORTS;
    while (FIRST_PORT + (int)*offset == root->launcher_port);
    return (in_port_t)(FIRST_PORT + *offset);
}

static wb_status meet_across_hosts(const wb_launch *launch, const wb_launch_root *root,
                                   wb_rendezvous *rendezvous)
{
    uint64_t offset = wb_hash(0, &root->job, sizeof root->job);
    const bool bare_ipv6 = strchr(root->host, ':') && *root->host != '[';
    char address[WB_SETTING_TEXT_BYTES];
    snprintf(address, sizeof address, bare_ipv6 ? "[%s]:%d" : "%s:%d", root->host,
             next_port(root, &offset));
    if (wb_rendezvous_from_address(address, rendezvous) != WB_OK)
        return wb_fail(WB_ERR_ARG,
                       "%s puts rank 0 on %s (%s), but %s; set WB_ADDRESS to its host:port",
                       launch->name, root->host, root->variable, wb_last_error());
    rendezvous->source = root->variable;
    rendezvous->on_all_addresses = true;
    while (rendezvous->spare_count < (int)WB_COUNT(rendezvous->spare_ports))
        rendezvous->spare_ports[rendezvous->spare_count++] = next_port(root, &offset);
    return WB_OK;
}

wb_status wb_rendezvous_from_launch(const wb_launch *launch, const char *token,
                                    wb_rendezvous *rendezvous)
{
    wb_launch_root root;
    WB_TRY(wb_launch_find_root(launch, &root));
    if (*root.host) {
        WB_TRY(meet_across_hosts(launch, &root, rendezvous));
        rendezvous->job = root.job;
        return wb_secret_of_job(root.job, token, &rendezvous->secret);
    }
    /* The Unix socket admits only this user, so its secret need not be hard to guess. */
    meet_on_this_host(root.job, rendezvous);
    rendezvous->secret = wb_secret_mac(token, strlen(token), &root.job, sizeof root.job);
    return WB_OK;
}

/* Without a token, only the launcher tells one user's jobs apart. So `job` covers rank 0's host as
 * well as the job's name, where the launcher gives it. */
static bool identify_without_token(const wb_settings *settings, uint64_t *job)
{
    wb_launch launch;
    wb_launch_root root;
    if (wb_launch_read(&launch) != WB_OK || !launch.launcher || launch.rank != settings->rank ||
        launch.nranks != settings->nranks)
        return false;
    if (wb_launch_find_root(&launch, &root) != WB_OK)
        return wb_launch_identify(&launch, job);
    *job = *root.host ? wb_hash_text(root.job, root.host) : root.job ^ wb_kernel_id();
    return true;
}

wb_status wb_secret_at_address(const wb_settings *settings, wb_secret *secret)
{
    uint64_t job = 0;
    if (!*settings->token && !identify_without_token(settings, &job))
        return wb_fail(WB_ERR_ARG,
                       "a job that meets at %s needs a secret of its own, and no launcher names "
                       "this one: set WB_TOKEN to the same %d or more random characters on every "
                       "rank",
                       settings->address, WB_SHORTEST_SECRET);
    /* Mix in the job's name too, since two jobs started from one script share its token. */
    if (*settings->token && settings->launch.launcher)
        (void)wb_launch_identify(&settings->launch, &job);
    return wb_secret_of_job(job, settings->token, secret);
}
