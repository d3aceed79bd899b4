/* conformance [VARIANT-PATTERN [SCENARIO-PATTERN]]   every scenario on every variant
 * conformance --hardware [SCENARIO-PATTERN]          the same on this host's adapters
 * conformance --hardware-fabric [SCENARIO-PATTERN]   the same with libfabric's provider for them
 * conformance --list [VARIANT-PATTERN]               the variants, and which move gigabytes
 *
 * Variants are named like cpu/copy/processes; patterns are the shell's. */
#include <fnmatch.h>
#include <stdio.h>

#include "conformance/variants.h"

/* Such a variant runs once with kernels' doorbells and once with host threads'. */
static bool has_doorbell_modes(const variant *on)
{
    return uses_engine(on, "mlx5");
}

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "--hardware") == 0) {
        const bool model = argc > 2 && strcmp(argv[2], "--on-the-model") == 0;
        return hardware_main(model, argv[2 + model]);
    }
    if (argc > 1 && strcmp(argv[1], "--hardware-fabric") == 0)
        return hardware_fabric_main(argv[2]);
    const bool listing = argc > 1 && strcmp(argv[1], "--list") == 0;
    argc -= listing;
    argv += listing;
    int ran = 0, failed = 0;
    for (int gpu = 0; gpu <= 1; gpu++)
        for (const variant *on = variants; on->name; on++)
            for (int cpu_doorbells = 0;
                 cpu_doorbells <= has_doorbell_modes(on) && !(gpu && on->cpu_only);
                 cpu_doorbells++) {
                pass which = {on, gpu, cpu_doorbells, ""};
                snprintf(which.name, sizeof which.name, "%s/%s%s", gpu ? "gpu" : "cpu", on->name,
                         !has_doorbell_modes(on) ? ""
                         : cpu_doorbells         ? "/cpu-doorbell"
                                                 : "/gpu-doorbell");
                if (argc > 1 && fnmatch(argv[1], which.name, FNM_EXTMATCH) != 0)
                    continue;
                ran++;
                if (listing)
                    printf("%s%s\n", which.name, on->gigabytes ? " gigabytes" : "");
                else
                    failed += !pass_succeeds(which, argc > 2 ? argv[2] : "*");
            }
    if (!ran)
        fprintf(stderr, "No variant matches.\n");
    return failed || !ran;
}
