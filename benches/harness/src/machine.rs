//! The CPU and system that a figure was measured on.

use std::num::NonZero;

/// Larger than any last-level cache known, for a CPU that does not tell.
const ASSUMED_CACHE_BYTES: usize = 512 << 20;

/// This machine, as far as it describes itself.
#[derive(Clone, Debug)]
pub struct Machine {
    /// The CPU's name.
    pub cpu: String,
    /// The logical CPUs that this process may use.
    pub cores: usize,
    /// The data caches, nearest first.
    pub caches: Vec<CpuCache>,
    /// The operating system and its release.
    pub kernel: String,
    /// Linux's setting for transparent huge pages.
    pub huge_pages: Option<String>,
}

/// One data cache of the CPU.
#[derive(Clone, Copy, Debug)]
pub struct CpuCache {
    /// 1 for L1, and so on.
    pub level: u8,
    /// The size of one instance.
    pub bytes: usize,
    /// The logical CPUs that share an instance.
    pub shared_by: usize,
}

impl Machine {
    /// Asks the CPU and the operating system.
    pub fn detect() -> Self {
        let (cpu, mut caches) = cpu_and_caches();
        caches.sort_by_key(|cache| cache.level);
        let release = read("/proc/sys/kernel/osrelease").unwrap_or_default();
        let huge_pages = read("/sys/kernel/mm/transparent_hugepage/enabled");
        Self {
            cpu: cpu.unwrap_or_else(|| format!("an unnamed {} CPU", std::env::consts::ARCH)),
            cores: cores(),
            caches,
            kernel: format!("{} {release}", std::env::consts::OS).trim().to_owned(),
            huge_pages: huge_pages.and_then(|choices| Some(choices.split(['[', ']']).nth(1)?.to_owned())),
        }
    }

    /// The most last-level cache that this many threads can have between them.
    pub fn last_level_bytes(&self, threads: usize) -> usize {
        self.caches.last().map_or(ASSUMED_CACHE_BYTES, |cache| {
            cache.bytes * threads.min(self.cores.div_ceil(cache.shared_by.max(1)))
        })
    }
}

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

fn read(path: &str) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned())
}

/// From CPUID, which is also right in sandboxes and emulators, where Linux's files are missing or the host's.
#[cfg(target_arch = "x86_64")]
fn cpu_and_caches() -> (Option<String>, Vec<CpuCache>) {
    let cpuid = raw_cpuid::CpuId::new();
    // Cloud CPUs often have a bare brand, which the family and model make exact.
    let name = cpuid.get_processor_brand_string().zip(cpuid.get_feature_info()).map(|(brand, info)| {
        format!("{} (family {}, model {})", brand.as_str().trim(), info.family_id(), info.model_id())
    });
    let caches = cpuid.get_cache_parameters().into_iter().flatten();
    let caches =
        caches.filter(|cache| cache.cache_type() != raw_cpuid::CacheType::Instruction).map(|cache| {
            let set_bytes =
                cache.associativity() * cache.physical_line_partitions() * cache.coherency_line_size();
            CpuCache {
                level: cache.level(),
                bytes: cache.sets() * set_bytes,
                shared_by: cache.max_cores_for_cache(),
            }
        });
    (name, caches.collect())
}

#[cfg(not(target_arch = "x86_64"))]
fn cpu_and_caches() -> (Option<String>, Vec<CpuCache>) {
    let info = read("/proc/cpuinfo").unwrap_or_default();
    let field = |name| Some(info.lines().find_map(|line| line.strip_prefix(name))?.split_once(':')?.1.trim());
    let arm = field("CPU implementer").zip(field("CPU part"));
    let name = arm.map(|(implementer, part)| format!("Arm implementer {implementer}, part {part}"));
    let cache = |index| {
        let file = |name| read(&format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{name}"));
        file("type").filter(|kind| kind != "Instruction")?;
        let sharers: u32 =
            file("shared_cpu_map")?.chars().filter_map(|c| c.to_digit(16)).map(u32::count_ones).sum();
        Some(CpuCache {
            level: file("level")?.parse().ok()?,
            bytes: file("size")?.strip_suffix('K')?.parse::<usize>().ok()? << 10,
            shared_by: sharers as usize,
        })
    };
    (name, (0..8).filter_map(cache).collect())
}
