//! Whole programs as users write them, beside those of docs/rust.md. Most mark one element, and check where it lands.

use kvpack::half::{bf16, f16};
use kvpack::*;

#[test]
fn pack_in_place() -> Result<()> {
    let shape = Shape { blocks: 8, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
    let format = Format::fused(DType::F16, shape, Order::HeadMajor)?;
    let mut cache = vec![f16::ZERO; format.elements()];
    cache[128] = f16::ONE; // block 0, head 0, token 1, channel 0

    let layout = Layout::read_by_vllm(DType::F16, DType::F16, shape)?;
    Plan::pack(format, layout)?.run_in_place(&mut cache, &[5, 0])?;
    assert_eq!((layout, cache[1]), (Layout::Vec, f16::ONE));
    Ok(())
}

#[test]
fn pack_into_other_blocks() -> Result<()> {
    let shape = Shape { blocks: 8, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
    let staging = Format::fused(DType::Bf16, Shape { blocks: 2, ..shape }, Order::HeadMajor)?;
    let engine = Format::fused(DType::Bf16, shape, Order::HeadMajor)?.with_layout(Layout::Amx)?;
    let (received, mut cache) = (vec![7u16; staging.elements()], vec![0u16; engine.elements()]);

    Plan::builder(staging, engine).build()?.run(&received, &mut cache, Request::mapped(&[0, 1], &[6, 3]))?;
    let firsts: Vec<u16> = cache.chunks(2 * 64 * 128).map(|block| block[0]).collect();
    assert_eq!(firsts, [0, 0, 0, 7, 0, 0, 7, 0]);
    Ok(())
}

#[test]
fn token_major_blocks() -> Result<()> {
    let shape = Shape { blocks: 8, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
    let format = Format::fused(DType::Bf16, shape, Order::TokenMajor)?;
    let mut cache = vec![0u16; format.elements()];
    cache[128] = 7; // token 0 of head 1

    Plan::pack(format, Layout::Amx)?.run_in_place(&mut cache, &[0])?;
    assert_eq!(cache[64 * 128], 7); // the start of head 1's tile
    Ok(())
}

#[test]
fn unpaged_keys_and_values() -> Result<()> {
    // Two tensors of [heads, tokens, dim]. For [tokens, heads, dim], use Order::TokenMajor.
    let prefill = Format::separate(DType::F16, Shape::unpaged(100, 2, 64), Order::HeadMajor)?;
    let (keys, values) = (vec![1u16; 2 * 100 * 64], vec![2u16; 2 * 100 * 64]);

    let shape = Shape { blocks: 8, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
    let engine = Format::fused(DType::F16, shape, Order::HeadMajor)?.with_layout(Layout::Vec)?;
    let mut cache = vec![0u16; engine.elements()];

    let plan = Plan::builder(prefill, engine).build()?;
    plan.run((&keys, &values), &mut cache, Request::mapped(&[0], &[0, 4]))?;
    assert_eq!((cache[0], cache[64 * 64]), (1, 2));
    Ok(())
}

#[test]
fn any_strides() -> Result<()> {
    let shape = Shape { blocks: 8, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
    let layer = 2 * 64 * 128;
    let keys = Strides { offset: layer, block: 3 * layer + 256, head: 64 * 128, token: 128 };
    let format = Format::strided(DType::Bf16, shape, keys, Strides { offset: layer + 64, ..keys })?;
    let mut cache = vec![0u16; 8 * keys.block];
    (cache[128], cache[layer + 128]) = (7, 7); // token 1, in layers 0 and 1

    Plan::pack(format, Layout::Amx)?.run_in_place(&mut cache, &[0])?;
    assert_eq!((cache[128], cache[layer + 2]), (7, 7)); // only layer 1 moved
    Ok(())
}

#[test]
fn zero_the_tail() -> Result<()> {
    let shape = Shape { blocks: 2, heads: 1, block_size: 64, key_dim: 64, value_dim: 64 };
    let format = Format::fused(DType::Bf16, shape, Order::HeadMajor)?;
    let mut cache = vec![bf16::NAN; format.elements()];
    cache[..101 * 128].fill(bf16::ONE);

    Plan::pack(format, Layout::Amx)?.run_in_place(&mut cache, Request::blocks(&[0, 1]).with_tokens(101))?;
    assert_eq!(cache.iter().map(|x| x.to_f32()).sum::<f32>(), 101.0 * 128.0);
    Ok(())
}

#[test]
fn null_blocks_and_padding() -> Result<()> {
    let shape = Shape { blocks: 2, heads: 1, block_size: 64, key_dim: 64, value_dim: 64 };
    let format = Format::fused(DType::Bf16, shape, Order::HeadMajor)?;
    let mut cache = vec![7u16; format.elements()];

    let block_table: Vec<i32> = vec![0, 0, 1, -1];
    let request = Request::blocks(&block_table).with_tokens(130).with_null_block(0);
    Plan::pack(format, Layout::Vec)?.run_in_place(&mut cache, request)?;
    assert_eq!((cache[2], &cache[64 * 128..][..3]), (7, &[7, 7, 0][..])); // block 1 has two tokens
    Ok(())
}

#[test]
fn change_the_block_size() -> Result<()> {
    let shape = Shape { blocks: 8, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
    let small = Format::fused(DType::F16, Shape { block_size: 16, ..shape }, Order::HeadMajor)?;
    let large = Format::fused(DType::F16, shape, Order::HeadMajor)?.with_layout(Layout::Vec)?;
    let (received, mut cache) = (vec![7u16; small.elements()], vec![9u16; large.elements()]);

    let request = Request::mapped(&[4, 1, 7, 2, 5], &[3, 0]); // 80 tokens
    Plan::builder(small, large).build()?.run(&received, &mut cache, request)?;
    assert_eq!(cache[15..17], [7, 0]); // the last token, and the slot after it
    Ok(())
}

#[test]
fn move_a_range_of_heads() -> Result<()> {
    let shape = Shape { blocks: 1, heads: 8, block_size: 64, key_dim: 64, value_dim: 64 };
    let shard = Format::fused(DType::Bf16, Shape { heads: 4, ..shape }, Order::HeadMajor)?;
    let whole = Format::fused(DType::Bf16, shape, Order::HeadMajor)?.with_layout(Layout::Amx)?;
    let mut cache = vec![0u16; whole.elements()];

    for (rank, received) in [1u16, 2].map(|fill| vec![fill; shard.elements()]).iter().enumerate() {
        let first = heads_of_rank(8, 2, rank)?.start;
        Plan::builder(shard, whole).heads(0..4, first).build()?.run(received, &mut cache, &[0])?;
    }
    let firsts: Vec<u16> = cache.chunks(64 * 128).map(|tile| tile[0]).collect();
    assert_eq!(firsts, [1, 1, 1, 1, 2, 2, 2, 2]);
    Ok(())
}

#[test]
fn repack_or_unpack() -> Result<()> {
    let shape = Shape { blocks: 1, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
    let plain = Format::fused(DType::Bf16, shape, Order::HeadMajor)?;
    let mut cache = vec![0u16; plain.elements()];
    cache[2] = 7; // token 1, in the amx layout

    let (amx, bfmmla) = (plain.with_layout(Layout::Amx)?, plain.with_layout(Layout::Bfmmla)?);
    Plan::builder(amx, bfmmla).build()?.run_in_place(&mut cache, &[0])?;
    assert_eq!(cache[4], 7);
    Plan::unpack(plain, Layout::Bfmmla)?.run_in_place(&mut cache, &[0])?;
    assert_eq!(cache[128], 7);
    Ok(())
}

#[test]
fn write_tokens_by_slot() -> Result<()> {
    let batch = Format::separate(DType::F32, Shape::unpaged(16, 2, 64), Order::TokenMajor)?;
    let keys: Vec<f32> = (1..=16).flat_map(|token| [token as f32; 2 * 64]).collect();
    let values = keys.clone();

    let shape = Shape { blocks: 8, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
    let engine = Format::fused(DType::F32, shape, Order::HeadMajor)?.with_layout(Layout::Vec)?;
    let mut cache = vec![0f32; engine.elements()];

    let plan = Plan::builder(batch, engine).build()?;
    plan.run((&keys, &values), &mut cache, Request::slots(&[2, -1, 0, 2]))?;
    assert_eq!(cache[..3], [3.0, 0.0, 4.0]);
    Ok(())
}

#[test]
fn read_tokens_by_slot() -> Result<()> {
    let shape = Shape { blocks: 8, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
    let engine = Format::fused(DType::Bf16, shape, Order::HeadMajor)?.with_layout(Layout::Vec)?;
    let chunk = Format::fused(DType::Bf16, Shape::unpaged(3, 2, 64), Order::TokenMajor)?;
    let (mut cache, mut saved) = (vec![0u16; engine.elements()], vec![0u16; chunk.elements()]);
    cache[38] = 7; // slot 38, head 0, channel 0

    let request = Request::between(Tokens::slots(&[37, 38, 39]), Tokens::blocks(&[0]));
    Plan::builder(engine, chunk).build()?.run(&cache, &mut saved, request)?;
    assert_eq!(saved[2 * 128], 7); // the chunk's second token
    Ok(())
}

#[test]
fn move_tokens_within_a_cache() -> Result<()> {
    let shape = Shape { blocks: 4, heads: 1, block_size: 64, key_dim: 64, value_dim: 64 };
    let format = Format::fused(DType::Bf16, shape, Order::HeadMajor)?.with_layout(Layout::Vec)?;
    let mut cache = vec![0u16; format.elements()];
    cache[40..47].copy_from_slice(&[40, 41, 42, 43, 44, 45, 46]); // channel 0 of these slots
    let plan = Plan::builder(format, format).build()?;

    // The accepted draft tokens move down.
    plan.run_in_place(
        &mut cache,
        Request::between(Tokens::slots(&[41, 44, 46]), Tokens::slots(&[40, 41, 42])),
    )?;
    // A fork takes its own copy of block 0.
    plan.run_in_place(&mut cache, Request::mapped(&[0], &[3]))?;
    assert_eq!(cache[3 * 64 * 128..][40..43], [41, 44, 46]);
    Ok(())
}

#[test]
fn find_an_element() -> Result<()> {
    let shape = Shape { blocks: 8, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
    let format = Format::fused(DType::Bf16, shape, Order::HeadMajor)?.with_layout(Layout::Amx)?;

    let (block, head, token, channel) = (3, 1, 5, 0);
    let tile = format.tile_offset(Half::Values, block, head)?;
    assert_eq!(tile, (3 * 2 + 1) * 64 * 128 + 64 * 64);
    assert_eq!(format.element_offset(Half::Values, block, head, token, channel)?, tile + 2 * 32 + 1);
    Ok(())
}

#[test]
fn bytes() -> Result<()> {
    let format = Format::fused(DType::F16, Shape::unpaged(64, 2, 64), Order::HeadMajor)?;
    let mut file = vec![0u8; 2 * format.elements()];
    file[2 * 128] = 7; // the low byte of token 1, channel 0

    Plan::pack(format, Layout::Vec)?.run_in_place(BufferMut::from_bytes(&mut file, None), &[0])?;
    assert_eq!(file[2], 7);
    Ok(())
}

#[test]
fn to_fp8_and_back() -> Result<()> {
    let shape = Shape { blocks: 1, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
    let wide = Format::fused(DType::Bf16, shape, Order::HeadMajor)?;
    let narrow = Format::fused(DType::F8E4M3, shape, Order::HeadMajor)?.with_layout(Layout::Amx)?;
    let (received, mut cache) = (vec![bf16::ONE; wide.elements()], vec![0u8; narrow.elements()]);
    assert!(matches!(Plan::builder(wide, narrow).build(), Err(Error::InvalidCast { .. })));

    let cast = Cast::Quantize { key_scale: 0.5, value_scale: 2.0 };
    Plan::builder(wide, narrow).cast(cast).build()?.run(&received, &mut cache, &[0])?;
    assert_eq!((cache[0], cache[64 * 64]), (0x40, 0x30)); // 2.0 and 0.5

    let casts = [0.5, 3.0].map(|key_scale| Cast::Dequantize { key_scale, value_scale: 2.0 });
    let mut widened = vec![bf16::ZERO; wide.elements()];
    Plan::builder(narrow, wide).cast_by_head(casts).build()?.run(&cache, &mut widened, &[0])?;
    assert_eq!([0, 64 * 128].map(|head| widened[head].to_f32()), [1.0, 6.0]);
    Ok(())
}

#[test]
fn from_8_bits_to_8_bits() -> Result<()> {
    let format = |dtype| Format::fused(dtype, Shape::unpaged(1, 1, 1), Order::HeadMajor);
    let mut token = [0x7eu8, 0x78]; // 448 and 256

    let cast = Cast::Rescale { key_scale: 0.5, value_scale: 0.5 };
    let plan = Plan::builder(format(DType::F8E4M3)?, format(DType::F8E4M3Fnuz)?).cast(cast).build()?;
    plan.run_in_place(&mut token, &[0])?;
    assert_eq!(token, [0x7e, 0x78]); // the same codes, which now mean 224 and 128
    Ok(())
}

#[test]
fn different_key_and_value_sizes() -> Result<()> {
    let shape = Shape { blocks: 8, heads: 2, block_size: 64, key_dim: 192, value_dim: 128 };
    let format = Format::fused(DType::Bf16, shape, Order::HeadMajor)?;
    let mut cache = vec![0u16; format.elements()];
    cache[192] = 7; // the first value

    Plan::pack(format, Layout::Amx)?.run_in_place(&mut cache, &[0])?;
    assert_eq!(cache[64 * 192], 7); // just after the keys
    Ok(())
}

#[test]
fn latent_caches() -> Result<()> {
    let small = Format::fused(DType::Bf16, Shape::latent(4, 16, 576), Order::HeadMajor)?;
    let large = Format::fused(DType::Bf16, Shape::latent(1, 64, 576), Order::HeadMajor)?;
    let received: Vec<u16> = (0..4).flat_map(|block| [block; 16 * 576]).collect();
    let mut cache = vec![0u16; large.elements()];
    assert!(matches!(large.with_layout(Layout::Amx), Err(Error::LatentCache { .. })));

    Plan::builder(small, large).build()?.run(&received, &mut cache, Request::mapped(&[3, 1, 0, 2], &[0]))?;
    assert_eq!([0, 16, 32, 48].map(|token| cache[token * 576]), [3, 1, 0, 2]);
    Ok(())
}

#[test]
fn mla_in_two_planes() -> Result<()> {
    let shape = Shape { blocks: 4, heads: 1, block_size: 16, key_dim: 512, value_dim: 64 };
    let planes = Format::separate(DType::Bf16, shape, Order::TokenMajor)?;
    let rows = Format::fused(DType::Bf16, shape, Order::TokenMajor)?;
    let (compressed, rotary) = (vec![1u16; 4 * 16 * 512], vec![2u16; 4 * 16 * 64]);
    let mut latent = vec![0u16; 4 * 16 * 576];

    Plan::builder(planes, rows).build()?.run((&compressed, &rotary), &mut latent, &[0])?;
    assert_eq!([0, 511, 512, 575, 576].map(|at| latent[at]), [1, 1, 2, 2, 1]);
    Ok(())
}

#[test]
fn everything_at_once() -> Result<()> {
    let shape = Shape { blocks: 9, heads: 8, block_size: 16, key_dim: 128, value_dim: 128 };
    let gpu = Format::paired(DType::F16, shape, Order::TokenMajor)?;
    let shape = Shape { blocks: 3, heads: 4, block_size: 64, ..shape };
    let cpu = Format::fused(DType::Bf16, shape, Order::HeadMajor)?.with_layout(Layout::Amx)?;
    let (received, mut cache) = (vec![f16::ONE; gpu.elements()], vec![bf16::NAN; cpu.elements()]);

    let plan = Plan::builder(gpu, cpu).heads(4..8, 0).cast(Cast::Round).build()?;
    let request = Request::mapped(&[0, 1, 2, 3, 4, 5, 6, 7, 8], &[2, 0, 1]).with_tokens(130);
    plan.run(&received, &mut cache, request)?;
    assert_eq!(cache.iter().map(|x| x.to_f32()).sum::<f32>(), 130.0 * 4.0 * 256.0);
    Ok(())
}

#[test]
fn all_layers_on_your_threads() -> Result<()> {
    let shape = Shape { blocks: 8, heads: 8, block_size: 64, key_dim: 64, value_dim: 64 };
    let format = Format::fused(DType::Bf16, shape, Order::HeadMajor)?;
    let mut layers = vec![vec![0u16; format.elements()]; 4];
    layers.iter_mut().for_each(|layer| layer[128] = 7);

    let plan = Plan::pack(format, Layout::Amx)?;
    let mut job = Job::new(&[5, 0, 2]);
    for layer in &mut layers {
        job.add_in_place(&plan, layer)?;
    }
    std::thread::scope(|scope| {
        for piece in job.split(4) {
            scope.spawn(|| piece.run());
        }
    });
    assert!(layers.iter().all(|layer| layer[2] == 7));
    Ok(())
}

#[test]
fn a_pool_that_other_threads_are_reading() -> Result<()> {
    let shape = Shape { blocks: 2, heads: 1, block_size: 64, key_dim: 64, value_dim: 64 };
    let format = Format::fused(DType::Bits8, shape, Order::HeadMajor)?;
    let plan = Plan::pack(format, Layout::Vec)?;
    let mut pool = vec![0u8; format.elements()];
    (pool[128], pool[64 * 128 + 128]) = (7, 7); // token 1 of each block

    let memory: *mut [u8] = pool.as_mut_slice();
    // SAFETY: block 0 is initialised, and nothing writes it while it is borrowed.
    let decoding = unsafe { std::slice::from_raw_parts(memory.cast::<u8>(), 64 * 128) };
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(decoding[128], 7));
        // SAFETY: the pool outlives the call, and no other thread uses block 1.
        plan.run_in_place(unsafe { BufferMut::from_raw(memory, None) }, &[1])
    })?;
    assert_eq!(pool[64 * 128 + 1], 7);
    Ok(())
}

#[test]
fn the_formula_holds_on_a_fused_tile() -> Result<()> {
    let shape = Shape { blocks: 1, heads: 1, block_size: 32, key_dim: 8, value_dim: 16 };
    let format = Format::fused(DType::Bits16, shape, Order::HeadMajor)?;
    let plain: Vec<u16> = (0..32 * 24).collect();
    let mut packed = plain.clone();
    Plan::pack(format, Layout::Amx)?.run_in_place(&mut packed, &[0])?;

    let offset = |n, k, rows| n / 16 * 16 * rows + k / 2 * 16 * 2 + n % 16 * 2 + k % 2;
    let (keys, values) = packed.split_at(32 * 8);
    for (token, row) in plain.chunks(24).enumerate() {
        assert!((0..8).all(|channel| keys[offset(token, channel, 8)] == row[channel]));
        assert!((0..16).all(|channel| values[offset(channel, token, 32)] == row[8 + channel]));
    }
    Ok(())
}

#[test]
fn attention_on_your_threads() -> Result<()> {
    let shape = Shape { blocks: 16, heads: 8, block_size: 64, key_dim: 128, value_dim: 128 };
    let format = Format::fused(DType::Bf16, shape, Order::HeadMajor)?.with_layout(Layout::Amx)?;
    let attention = Attention::builder(format, 32, DType::Bf16).build()?; // once, for 32 query heads

    let cache = vec![bf16::ONE; format.elements()];
    let (query, mut output) = (vec![bf16::ZERO; 2 * 32 * 128], vec![bf16::ZERO; 2 * 32 * 128]);
    // Two requests, of 130 tokens and of 70. Their newest tokens are already in the cache.
    let batch = Batch::new(&[7, 2, 11, 0, 4, -1], &[130, 70]);
    attention.run(&query, &cache, batch, &mut output)?;

    // Or on your own threads.
    let pieces = attention.job(&query, &cache, batch, &mut output)?.split(4);
    std::thread::scope(|scope| pieces.into_iter().for_each(|piece| _ = scope.spawn(|| piece.run())));
    assert_eq!(output[0], bf16::ONE);
    Ok(())
}
