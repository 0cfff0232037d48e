-- Whether a row's device, runtime and settings are among those asked for. NULL asks for any.
CREATE OR REPLACE MACRO _is_run(_device, _runtime, _settings, _asked) AS
(_asked.device IS NULL OR lower(_device) = lower(_asked.device))
AND (_asked.runtime IS NULL OR lower(_runtime) = lower(_asked.runtime))
AND (_asked.settings IS NULL OR list_has_all(map_entries(_settings), map_entries(_asked.settings)));

-- One row, whose `asked` is for _is_run.
CREATE OR REPLACE MACRO _run(_device, _runtime, _settings) AS TABLE
SELECT struct_pack(device := _device::VARCHAR, runtime := _runtime::VARCHAR,
                   settings := _settings::MAP(VARCHAR, VARCHAR)) AS asked;

-- The rows of the calibrations that are asked for, each calibration with a number.
CREATE OR REPLACE MACRO _calibrations(_device, _runtime, _settings) AS TABLE
SELECT _c.device, _c.runtime, _c.settings, _c.* EXCLUDE (device, runtime, settings),
       dense_rank() OVER (ORDER BY _c.device, _c.runtime, _c.settings) AS _fit
FROM calibrations _c, _run(_device, _runtime, _settings) WHERE _is_run(_c.device, _c.runtime, _c.settings, asked);

-- True, or an error that says what there is.
CREATE OR REPLACE MACRO _is_calibrated(_device, _runtime, _settings) AS
if(EXISTS (FROM _calibrations(_device, _runtime, _settings)), true, error(
  'there is no calibration for ' || concat_ws(' with ', _device, _runtime, _settings::VARCHAR)
  || '. Store measurements with `graphstore measure`, then run `graphstore calibrate`. There is one for: '
  || (SELECT coalesce(string_agg(DISTINCT concat_ws(' ', _k.device, _k.runtime, nullif(_k.settings::VARCHAR, '{}')), ', '), 'none')
      FROM calibrations _k)));

CREATE OR REPLACE MACRO _elements(_shape) AS
CASE WHEN _shape IS NULL THEN 0 ELSE coalesce(list_product(_shape), 1) END;

-- The work of each node in the table named `_rows`, as graphstore/prediction/kernels.py describes it.
CREATE OR REPLACE MACRO _kernel_work(_rows) AS TABLE
WITH
  _each AS NOT MATERIALIZED (
    SELECT _n.model_id, node_id, op, op_type, domain, family, params, input_shapes, output_shapes, canonical_attributes,
           executions::DOUBLE AS launches, flops::DOUBLE AS flops, link_bytes, macs > 0 AS is_contraction,
           CASE WHEN dtype LIKE '%32' OR dtype LIKE '%64' THEN 32 WHEN dtype LIKE '%16' THEN 16 ELSE 8 END AS bits,
           bytes_read::DOUBLE AS read, bytes_written::DOUBLE AS written,
           CASE WHEN kernel_id IS NULL OR NOT _m.is_variant THEN false
                ELSE flops > 0 OR (costed_as = 'Transpose' AND (attributes->>'graphstore_view') IS NULL) END AS is_unfused
    FROM query_table(_rows) _n JOIN (SELECT model_id, recipe IS NOT NULL AS is_variant FROM models) _m USING (model_id)
    WHERE NOT is_folded AND (NOT is_unfused AND flops = 0 AND memory_bytes = 0 AND link_bytes = 0) IS NOT true),
  _sized AS NOT MATERIALIZED (
    SELECT *,
           if(is_unfused,
              greatest(read, launches * bits / 8 * (
                _elements(input_shapes[1]) + if(family = 'elementwise', _elements(input_shapes[2]), 0)))
              + greatest(written, launches * bits / 8 * _elements(output_shapes[1])),
              read + written) AS traffic,
           if(is_contraction, json_extract_string(
             canonical_attributes, ['group', 'out_channels', 'in_channels', 'kernel_shape', 'batch_count', 'n', 'k']), NULL)
             AS stated
    FROM _each),
  _classed AS NOT MATERIALIZED (
    SELECT *, coalesce(stated[1]::BIGINT, 1) AS groups,
           CASE WHEN NOT is_contraction THEN CASE
                  WHEN op = 'BatchNormalization' THEN 'batch norm'
                  WHEN op = 'GlobalAveragePool' THEN 'reduction'
                  WHEN op = 'Softmax' OR family = 'normalization' THEN 'norm'
                  WHEN family = 'communication' THEN 'collective'
                  WHEN family IN ('activation', 'pooling', 'reduction', 'quantization') THEN family
                  WHEN family <> 'elementwise' THEN 'movement'
                  WHEN params > 0 THEN 'learned scale'
                  WHEN len(input_shapes[1]) > 0 AND len(input_shapes[2]) > 0 AND input_shapes[1] <> input_shapes[2]
                    THEN 'broadcast'
                  ELSE 'elementwise' END
                WHEN canonical_attributes IS NULL OR is_contraction IS NULL THEN NULL
                WHEN family = 'recurrent' THEN 'recurrent'
                WHEN family = 'attention' THEN CASE
                  WHEN len(input_shapes[1]) > 4 THEN 'unfused attention'
                  WHEN input_shapes[4] IS NOT NULL
                    AND (op_type = 'aten.scaled_dot_product_attention' OR (op_type = 'Attention' AND domain = ''))
                    THEN 'masked attention'
                  ELSE 'attention' END
                WHEN family = 'convolution' THEN CASE
                  WHEN groups > 1 AND stated[3]::BIGINT // groups = 1 THEN 'depthwise'
                  WHEN groups = 1 AND stated[4] IN ('[1]', '[1,1]', '[1,1,1]') THEN 'pointwise'
                  ELSE 'convolution' END
                WHEN stated[5]::HUGEINT > 1 THEN 'batched product'
                ELSE 'linear' END AS kernel_class
    FROM _sized),
  _shaped AS NOT MATERIALIZED (
    SELECT *,
           CASE WHEN NOT is_contraction OR kernel_class IN ('depthwise', 'recurrent') THEN NULL
                WHEN family = 'attention' THEN if(len(input_shapes[1]) >= 4, input_shapes[1][-1], NULL)
                ELSE coalesce(stated[2], stated[6])::BIGINT // groups END AS width,
           if(family = 'attention', NULL, coalesce(stated[3], stated[7])::BIGINT // groups) AS inputs
    FROM _classed)
SELECT model_id, node_id, kernel_class, if(is_contraction, bits, 32) AS bits, launches,
       if(is_contraction, flops, 0) AS flops,
       if(family = 'communication' AND NOT is_contraction, link_bytes::DOUBLE, traffic) AS memory_bytes,
       CASE WHEN family = 'convolution' AND is_contraction AND len(input_shapes[3]) = 1
            THEN launches * bits / 8 * _elements(output_shapes[1]) ELSE 0 END AS bias_bytes,
       coalesce((64 - width % 64) % 64 / nullif(width, 0), 0) AS padding,
       coalesce(width IS NOT NULL AND inputs > 0 AND (width % 8 > 0 OR inputs % 8 > 0), false) AS is_misaligned
FROM _shaped WHERE (is_contraction OR traffic > 0 OR link_bytes > 0) IS NOT false;

-- The times of the rows of _kernel_work in the table named `_work_table`, under each calibration in `_fit_table`.
-- graphstore/prediction/time_model.py is the same formula.
CREATE OR REPLACE MACRO _predicted_kernels(_work_table, _fit_table) AS TABLE
SELECT *, CASE WHEN compute_us = 0 THEN memory_us
               ELSE (compute_us ** overlap + memory_us ** overlap) ** (1 / overlap) END AS work_us
FROM (
  SELECT _fit, model_id, node_id, kernel_class, bits, overlap, max_share, launches * _f.launch_us AS launch_us,
         if(is_misaligned, 1 + misalignment_cost, 1) * 1e6 AS slowdown,
         if(flops = 0, 0, flops * (1 + padding_cost * padding) * slowdown / flops_per_second) AS compute_us,
         (memory_bytes + bias_passes * bias_bytes) * slowdown / bytes_per_second AS memory_us
  FROM query_table(_work_table) JOIN query_table(_fit_table) _f USING (kernel_class, bits));

-- A row for each model of `_model_table` and each calibration. The interval is that of the models left out of the fit.
-- It widens with the share of the time that goes to work of which the measured models had less, and with the
-- distance from their range of times.
CREATE OR REPLACE MACRO _predicted(_model_table, _work_table, _fit_table) AS TABLE
WITH
  _by_class AS (
    SELECT _fit, model_id, kernel_class, bits, max_share, sum(launch_us) AS launch_us, sum(work_us) AS work_us
    FROM _predicted_kernels(_work_table, _fit_table) GROUP BY ALL),
  _sums AS (
    SELECT _fit, model_id, any_value(total_us) AS total_us, sum(launch_us) AS launch_us,
           sum(greatest(0, work_us / total_us - max_share)) AS novel_share,
           arg_max(if(bits = 32, '', bits || '-bit ') || kernel_class, work_us / total_us - max_share) AS novelty
    FROM (SELECT *, nullif(sum(launch_us + work_us) OVER (PARTITION BY _fit, model_id), 0) AS total_us FROM _by_class)
    GROUP BY ALL),
  _calibrated AS (
    SELECT DISTINCT _fit, device, runtime, settings, max_launch_share, min_latency_ms, max_latency_ms, interval_ratio,
           max_footprint_bytes, is_shipped
    FROM query_table(_fit_table)),
  _asked AS (
    SELECT * REPLACE (if(is_shipped AND model_id IN (SELECT model_id FROM models WHERE contains(recipe, '--train')),
                         'this calibration is for inference: use `graphstore predict` for a training step',
                         unknown_reason) AS unknown_reason)
    FROM query_table(_model_table) CROSS JOIN _calibrated),
  _capacities AS (SELECT lower(device) AS _name, min(capacity_bytes) AS capacity_bytes FROM devices GROUP BY ALL),
  _rated AS (
    SELECT *, if(unknown_reason IS NULL, coalesce(total_us, 0) / 1000, NULL) AS latency_ms,
           coalesce(greatest(0, launch_us / total_us - max_launch_share), 0) AS novel_launch_share,
           coalesce(greatest(0, ln(min_latency_ms * 1000 / total_us), ln(total_us / 1000 / max_latency_ms)), 0) AS distance,
           exp(sqrt(ln(interval_ratio) ** 2 + (1.5 * (coalesce(novel_share, 0) + novel_launch_share)) ** 2
                    + (0.25 * distance) ** 2)) AS ratio,
           -- Autocast and fusion let a runtime hold less than the footprint, and a measured run may prove it.
           footprint_bytes > capacity_bytes AND footprint_bytes <= max_footprint_bytes AS may_fit
    FROM _asked LEFT JOIN _sums USING (_fit, model_id)
    LEFT JOIN _capacities ON _name = lower(device))
SELECT model_id, model, device, runtime, settings, dims, latency_ms, latency_ms / ratio AS low_ms,
       latency_ms * ratio AS high_ms, footprint_bytes AS memory_bytes,
       if(may_fit OR unknown_reason IS NOT NULL, NULL, footprint_bytes <= capacity_bytes) AS fits,
       coalesce(unknown_reason, nullif(concat_ws('; ',
         if(novel_share > 0.1, 'more ' || novelty || ' work than any measured model', NULL),
         if(novel_launch_share > 0.1, 'smaller kernels than any measured model', NULL),
         if(distance > ln(2), if(latency_ms < min_latency_ms, 'far faster', 'far slower') || ' than any measured model', NULL),
         if(may_fit, 'its footprint is past the capacity, but a larger one has run', NULL)
       ), '')) AS note
FROM _rated;

-- The chosen models as _predicted takes them, at their stored sizes.
CREATE OR REPLACE MACRO _predictable(_tag, _variants) AS TABLE
SELECT model_id, _m.model, _m.standard_dims AS dims, _t.footprint_bytes,
       CASE WHEN model_id IN (SELECT model_id FROM nodes WHERE canonical_attributes IS NULL)
              THEN 'it was costed by older rules: run `graphstore cost`'
            WHEN _t.flops IS NULL OR _t.memory_bytes IS NULL OR _t.link_bytes IS NULL
              THEN 'some of its costs are unknown: `graphstore show` says why' END AS unknown_reason
FROM models _m JOIN _totals _t USING (model_id) JOIN _chosen(NULL, _tag, _variants) USING (model_id);

-- Each model's predicted time for one pass at its stored sizes, from a calibration. These are no measurements.
-- @arg device: A device from table `calibrations`.
-- @arg runtime: A runtime from there. By default, a row for each.
-- @arg settings: Only the calibrations with these settings, such as MAP {'threads': '4'}.
-- @arg tag: Only the models with this tag.
-- @arg variants: false leaves variants out.
-- @column model: The model.
-- @columns calibrations: device runtime settings
-- @column dims: The sizes that the prediction is for.
-- @column latency_ms: The predicted time; NULL if a cost is unknown.
-- @column low_ms: The lower end of an interval that holds 80% of real times.
-- @column high_ms: Its upper end.
-- @column memory_bytes: The model's footprint: weights, buffers and the activation peak.
-- @column fits: Whether that is within the device's capacity; NULL if `devices` gives none, or if it is not and yet
--   a larger footprint was measured to run.
-- @column note: How the model is unlike those that were measured, or why there is no prediction.
-- @example FROM predicted_totals('rtx-4090', 'torch')
CREATE OR REPLACE MACRO predicted_totals(device, runtime := NULL, settings := NULL, tag := NULL, variants := true) AS TABLE
WITH
  _fits AS MATERIALIZED (FROM _calibrations(device, runtime, settings)),
  _checked AS MATERIALIZED (SELECT _is_calibrated(device, runtime, settings) AS is_calibrated),
  _wanted_models AS MATERIALIZED (FROM _predictable(tag, variants)),
  _picked AS NOT MATERIALIZED (FROM nodes SEMI JOIN _wanted_models USING (model_id)),
  _work AS NOT MATERIALIZED (FROM _kernel_work('_picked'))
SELECT _p.* EXCLUDE (model_id) FROM _checked LEFT JOIN _predicted('_wanted_models', '_work', '_fits') _p ON true
WHERE if(is_calibrated, _p.model IS NOT NULL, false) ORDER BY _p.model, _p.device, _p.runtime, _p.settings;

-- Where a model's predicted time goes, the slowest node first. The times add up to that of `predicted_totals`.
-- @arg model: The model's name.
-- @arg device: A device from table `calibrations`.
-- @arg runtime: A runtime from there. By default, rows for each.
-- @arg settings: Only the calibrations with these settings.
-- @columns calibrations: runtime settings
-- @columns nodes: node_id name op
-- @column kernel_class: The class whose constants time it.
-- @column time_us: Its predicted time in microseconds; NULL if its cost is unknown.
-- @column share: Its share of the known time.
-- @column bound: What takes the longest: compute, memory or launch.
-- @example FROM predicted_kernels('resnet50', 'rtx-4090', 'torch') LIMIT 3
CREATE OR REPLACE MACRO predicted_kernels(model, device, runtime := NULL, settings := NULL) AS TABLE
WITH
  _fits AS MATERIALIZED (FROM _calibrations(device, runtime, settings)),
  _checked AS MATERIALIZED (SELECT _is_calibrated(device, runtime, settings) AS is_calibrated),
  _own_id AS MATERIALIZED (SELECT _model_id(model) AS model_id),
  _picked AS MATERIALIZED (FROM _own_id, _nodes_of(model)),
  _work AS MATERIALIZED (FROM _kernel_work('_picked')),
  _runs AS (SELECT DISTINCT _fit, _f.runtime AS _runtime, _f.settings AS _settings FROM _fits _f)
SELECT _runtime AS runtime, _settings AS settings, node_id, name, op, _work.kernel_class, launch_us + work_us AS time_us,
       time_us / sum(time_us) OVER (PARTITION BY _fit) AS share,
       CASE WHEN launch_us > work_us THEN 'launch' WHEN compute_us > memory_us THEN 'compute'
            WHEN time_us IS NOT NULL THEN 'memory' END AS bound
FROM _checked LEFT JOIN (_work CROSS JOIN _runs) ON true
LEFT JOIN _predicted_kernels('_work', '_fits') USING (_fit, node_id)
LEFT JOIN (SELECT node_id, name, op FROM _picked) USING (node_id)
WHERE if(is_calibrated, node_id IS NOT NULL, false) ORDER BY _fit, time_us DESC NULLS FIRST, node_id;
