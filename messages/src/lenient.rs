//! Readers for fields that producers in other languages write in more than one way.

use std::{collections::BTreeMap, fmt, marker::PhantomData};

use serde::{Deserialize, Deserializer, de};

/// Takes `null` for the default.
pub(crate) fn or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Default + Deserialize<'de>,
{
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// Takes `null` for `true`.
pub(crate) fn or_true<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    Option::deserialize(deserializer).map(|value| value.unwrap_or(true))
}

/// Takes `60.0` too, which is how many languages write a duration's seconds.
pub(crate) fn whole_number<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<u64>, D::Error> {
    let whole = |number: serde_json::Number| {
        let float = number.as_f64().filter(|float| float.fract() == 0. && *float >= 0.);
        number
            .as_u64()
            .or(float.map(|float| float as u64))
            .ok_or_else(|| de::Error::custom("expected a whole number"))
    };
    Option::deserialize(deserializer)?.map(whole).transpose()
}

/// Like [`whole_number`], for a count that fits 32 bits.
pub(crate) fn small_number<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<u32>, D::Error> {
    let narrow = |number| u32::try_from(number).map_err(|_| de::Error::custom("too large"));
    whole_number(deserializer)?.map(narrow).transpose()
}

/// A number of bytes, or text with a unit. As in Docker, `g`, `GB` and `GiB` all mean 2^30.
pub(crate) fn byte_size<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<u64>, D::Error> {
    let size = match Deserialize::deserialize(deserializer)? {
        serde_json::Value::String(text) => {
            parse_size::Config::new().with_binary().parse_size(text.trim()).ok().map(Some)
        }
        other => whole_number(other).ok(),
    };
    size.ok_or_else(|| de::Error::custom(r#"expected bytes, or text such as "2g" or "512MiB""#))
}

/// Refuses a number with a reason: 644 and 420 are both what some producer means by `rw-r--r--`.
pub(crate) fn octal_text<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<String>, D::Error> {
    match Deserialize::deserialize(deserializer)? {
        serde_json::Value::Null => Ok(None),
        serde_json::Value::String(digits) => Ok(Some(digits)),
        _ => Err(de::Error::custom(r#"expected octal digits in a string, such as "755""#)),
    }
}

/// Takes `[]` too, which is how PHP and Lua write an empty map.
pub(crate) fn map_or_empty_list<'de, D, T>(deserializer: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Default + Deserialize<'de>,
{
    struct Map<T>(PhantomData<T>);

    impl<'de, T: Default + Deserialize<'de>> de::Visitor<'de> for Map<T> {
        type Value = Option<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a map")
        }

        fn visit_unit<E>(self) -> Result<Self::Value, E> {
            Ok(None)
        }

        fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
            T::deserialize(de::value::MapAccessDeserializer::new(map)).map(Some)
        }

        fn visit_seq<A: de::SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
            match list.next_element::<de::IgnoredAny>()? {
                None => Ok(Some(T::default())),
                Some(_) => Err(de::Error::invalid_type(de::Unexpected::Seq, &self)),
            }
        }
    }

    deserializer.deserialize_any(Map(PhantomData))
}

/// Drops the entries whose value is `null`.
pub(crate) fn without_nulls<'de, D>(deserializer: D) -> Result<BTreeMap<String, String>, D::Error>
where
    D: Deserializer<'de>,
{
    let entries: BTreeMap<String, Option<String>> =
        map_or_empty_list(deserializer)?.unwrap_or_default();
    Ok(entries.into_iter().filter_map(|(key, value)| Some((key, value?))).collect())
}
